# A small model that learns lip movements in minutes on two CPU cores.
steps: 2000
batch: 16
micro_batch: 8
log_every: 100
preview_every: 500
scores: {every: 500}
data: {window: 64, shortest: 48, std_floor: 1}
features: {bands: 40}
model: {width: 64, layers: 2, heads: 2, feed_forward: 128, audio_layers: 0, aligned_audio: true, audio_dropout: 0.1}
optimizer: {lr: 2e-3, beta2: 0.99, warmup: 50, weight_decay: 0.05, clip: 1}
velocity_weight: 1
ema: {enabled: true, decay: 0.995}
sampling: {respacing: 10, guidance: 1, clamp: true}
