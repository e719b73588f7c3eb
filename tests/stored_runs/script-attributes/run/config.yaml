steps: 4
seed: 0
batch: 4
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
shard_group: 0
overlap: true
profile:
  steps: []
  ranks:
  - 0
init_from: null
data:
  path: null
  workers: 0
  stage_to: null
save_every: 3
save_minutes: 10.0
save_share: 0.01
keep_checkpoints: 5
save_frozen: true
disk_patience: 60.0
log_every: 1
preview_every: 1000
scores:
  every: 0
  patience: 0
  stop_on_divergence: false
tensorboard: false
trackers: []
unused_parameters: []
max_skips: 10
skip_steps: []
spot_check_every: 199
repaired: []
accept_difference: 0
takeover: true
hang_timeout: 300.0
rendezvous_timeout: 300.0
