# A small guide for the bundled poses. Without codebook.run, it first trains a codebook.
steps: 1500
batch: 16
micro_batch: 8
log_every: 100
preview_every: 500
scores: {every: 500}
data: {part: body, window: 120, keyframe_every: 10}
features: {bands: 24}
model: {width: 32, layers: 2, heads: 2, feed_forward: 64, audio_blocks: 1, dropout: 0.05}
codebook: {own_steps: 800}
vq: {width: 32, codes: 64, stages: 2}
vq_optimizer: {lr: 2e-3, warmup: 50}
optimizer: {lr: 3e-3, warmup: 50}
