# audio2photoreal's guide, with wav2vec2 in place of its encoder. Set codebook.run.
steps: 1000000
batch: 4
micro_batch: 1
log_every: 1000
preview_every: 5000
scores: {every: 5000}
data: {part: body}
features: {kind: wav2vec2, channels: 2}
model: {null_tokens: 1998}
vq_optimizer: {warmup: 1000}
optimizer: {warmup: 5000, milestones: [50000, 400000]}
