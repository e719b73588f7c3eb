# audio2photoreal's codebook of body poses.
steps: 300000
batch: 4
micro_batch: 1
log_every: 200
preview_every: 10000
scores: {every: 1000}
data: {part: body}
optimizer: {warmup: 1000}
