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
  part: face
  fps: null
  encoding: cp1252
  tolerance: 0.25
  validation:
  - auto
  test:
  - auto
  held_out: 0.1
  window: 24
  shortest: 12
  keyframe_every: 6
  std_floor: 0.01
save_every: 5000
save_minutes: 10.0
keep_checkpoints: 5
save_frozen: true
disk_patience: 60.0
log_every: 1
preview_every: 0
scores:
  every: 4
  patience: 0
  stop_on_divergence: false
  count: 4
  repetitions: 5
  seed: 0
  reference: null
  guide: null
tensorboard: false
trackers: []
unused_parameters: []
max_skips: 10
hang_timeout: 300.0
rendezvous_timeout: 300.0
optimizer:
  lr: 0.001
  beta2: 0.999
  weight_decay: 0.0
  warmup: 2
  milestones:
  - 6
  gamma: 0.1
  anneal: null
  clip: 1.0
features:
  kind: mel
  channels: 1
  bands: 8
  rate: 100.0
  weights: null
model:
  width: 8
  layers: 1
  heads: 2
  feed_forward: 16
  null_tokens: 0
  dropout: 0.1
  audio_dropout: 0.2
  audio_layers: 1
  aligned_audio: false
  take_styles: false
  keyframes: true
  keyframe_dropout: 0.2
  smoothing: true
schedule: cosine
velocity_weight: 2.0
audio_jitter: 0.0
ema:
  enabled: true
  decay: 0.9
sampling:
  respacing: '4'
  guidance: 2.5
  temperature: 1.0
  style: null
  clamp: false
