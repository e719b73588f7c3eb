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
  beta2: 0.99
  weight_decay: 0.1
  warmup: 2
  milestones:
  - 4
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
  audio_blocks: 1
codebook:
  run: null
  own_steps: 2
vq:
  width: 4
  codes: 16
  stages: 2
  decay: 0.5
  revive_below: 0.3
  commitment: 0.02
  velocity_weight: 0.0
vq_optimizer:
  lr: 0.001
  beta2: 0.99
  weight_decay: 0.0
  warmup: 0
  milestones: []
  gamma: 0.1
  anneal: null
  clip: null
label_smoothing: 0.1
top_p: 0.94
