# A small codebook that learns the bundled poses in seconds.
steps: 1000
batch: 32
micro_batch: 16
log_every: 100
preview_every: 500
scores: {every: 500}
data: {part: body, window: 120, keyframe_every: 10}
vq: {width: 32, codes: 16, stages: 2}
optimizer: {lr: 2e-3, warmup: 50}
