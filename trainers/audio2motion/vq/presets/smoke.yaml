# A tiny codebook that uses every part of the step, for tests.
steps: 12
batch: 8
micro_batch: 2
log_every: 1
preview_every: 0
scores: {every: 4, count: 4}
data: {window: 24, shortest: 12, keyframe_every: 6}
vq: {width: 4, codes: 16, stages: 2, decay: 0.5, revive_below: 0.3, velocity_weight: 0.1}
optimizer: {warmup: 2, milestones: [6]}
