# A tiny model that uses every part of the step, for tests.
steps: 12
batch: 8
micro_batch: 2
log_every: 1
preview_every: 0
scores: {every: 4, count: 4}
data: {window: 24, shortest: 12, keyframe_every: 6}
features: {bands: 8}
model: {width: 8, layers: 1, heads: 2, feed_forward: 16, audio_layers: 1, keyframes: true, smoothing: true}
optimizer: {lr: 1e-3, warmup: 2, milestones: [6], clip: 1}
velocity_weight: 2
ema: {enabled: true, decay: 0.9}
sampling: {respacing: 4}
