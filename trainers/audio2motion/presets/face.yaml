# audio2photoreal's face model, with wav2vec2 in place of its encoders.
steps: 800000
batch: 4
micro_batch: 1
log_every: 1000
preview_every: 5000
scores: {every: 5000}
data: {part: face, shortest: 400}
features: {kind: wav2vec2-context, channels: 2}
model: {null_tokens: 1998}
sampling: {respacing: ddim500, guidance: 10}
