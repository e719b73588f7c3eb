# A small guide for the bundled poses. Without codebook.run, it first trains a codebook.
steps: 1000
batch: 16
micro_batch: 8
log_every: 100
preview_every: 500
scores: {every: 250}
data: {part: body, window: 120, keyframe_every: 10}
features: {bands: 24}
model: {width: 32, layers: 2, heads: 2, feed_forward: 64, audio_blocks: 0, dropout: 0.1}
codebook: {own_steps: 500}
vq: {width: 32, codes: 16, stages: 2}
vq_optimizer: {lr: 2e-3, warmup: 50}
optimizer: {lr: 3e-3, warmup: 50, weight_decay: 0.3}
