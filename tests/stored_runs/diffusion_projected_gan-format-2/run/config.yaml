steps: 5
seed: 0
batch: 8
micro_batch: 2
deterministic: true
precision: fp32
sync_batch_norm: false
device: auto
cuda:
  tf32: convolutions
  autotune: true
  share: false
compile: false
overlap: true
profile:
  steps: []
  ranks:
  - 0
init_from: null
data:
  path: null
  workers: 1
  stage_to: null
  resolution: 32
  aspect: '1:1'
  channels: auto
  fit: crop
  filter: bilinear
  background: white
  mirror: true
  labels: auto
  label_column: null
  image_column: null
  encoding: cp1252
  skip_unreadable: false
  cache: true
  max_megapixels: 200.0
  max_expansion: 100.0
save_every: 5000
save_minutes: 10.0
save_share: 0.01
keep_checkpoints: 5
save_frozen: true
disk_patience: 60.0
log_every: 1
preview_every: 0
scores:
  every: 0
  patience: 0
  stop_on_divergence: false
  extractor: auto
  weights: null
  size: null
  measures: []
  best_by: fd
  count: 50000
  reference: null
  reference_count: null
  by_shots: false
  truncation: 1.0
  seed: 0
  batch: 32
tensorboard: false
trackers: []
unused_parameters: []
max_skips: 10
takeover: true
hang_timeout: 300.0
rendezvous_timeout: 300.0
conditional: true
generator:
  latent: 8
  width: 1
  lite: false
discriminator:
  widths:
  - 4
  - 4
  - 4
  - 4
  separable: false
features:
  network: random
  weights: null
  size: 64
  mixing: 4
g_optimizer:
  lr: 0.0002
  beta2: 0.99
d_optimizer:
  lr: 0.0002
  beta2: 0.99
augment:
- color
- translation
- cutout
ema:
  kimg: 0.02
  ramp: 0.5
  use: true
strength:
  control: adaptive
  p: 0.4
  target: 0.6
  limit: 1.0
  interval: 2
  kimg: 0.2
  ramp: 0
chain:
  schedule: linear
  beta_start: 0.0001
  beta_end: 0.01
  t_min: 5
  t_max: 500
  noise: 0.5
  timesteps: priority
diffuse: first
