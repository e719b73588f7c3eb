steps: 5
seed: 0
batch: 8
micro_batch: 2
deterministic: false
precision: fp32
sync_batch_norm: false
device: auto
cuda:
  tf32: convolutions
  autotune: true
  share: false
compile: false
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
  channels: auto
  fit: crop
  filter: bilinear
  background: white
  mirror: true
  labels: auto
  label_column: null
  encoding: cp1252
  skip_unreadable: false
  cache: true
  max_megapixels: 200.0
  max_expansion: 100.0
save_every: 5000
save_minutes: 10.0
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
hang_timeout: 300.0
rendezvous_timeout: 300.0
conditional: true
generator:
  width: 4
  multipliers:
  - 4
  - 2
  - 2
  - 1
  attention:
  - 16
  spectral_norm: true
  spectral_iterations: 1
  spectral_eps: 1.0e-06
  init: ortho
  latent: 16
  hierarchical: true
  shared_embedding: true
  embedding: 8
  norm: batch
  norm_groups: 16
  norm_eps: 1.0e-05
discriminator:
  width: 4
  multipliers:
  - 1
  - 2
  - 2
  - 2
  attention: []
  spectral_norm: true
  spectral_iterations: 1
  spectral_eps: 1.0e-06
  init: ortho
  wide: true
  pooling_blocks: null
g_optimizer:
  lr: 0.001
  beta1: 0.0
  beta2: 0.999
  eps: 1.0e-06
  ortho: 0.0001
d_optimizer:
  lr: 0.001
  beta1: 0.0
  beta2: 0.999
  eps: 1.0e-06
  ortho: 0.0
d_steps: 2
augment:
- color
- translation
- cutout
classes:
  real: data
  fake: balanced
  temperature: 2.0
ema:
  decay: 0.9
  start: 3
standing_batches: 2
