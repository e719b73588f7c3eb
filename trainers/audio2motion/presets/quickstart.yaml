# A small model that learns lip movements in minutes on two CPU cores.
steps: 4000
batch: 16
micro_batch: 8
log_every: 100
preview_every: 1000
scores: {every: 500}
data: {window: 48, shortest: 40, std_floor: 3, held_out: 0.03}
features: {bands: 64}
model:
  {width: 64, layers: 1, heads: 2, feed_forward: 128, audio_layers: 0, aligned_audio: true,
   take_styles: true, dropout: 0.15, audio_dropout: 0.1}
schedule: linear
audio_jitter: 0.35
optimizer: {lr: 3e-3, beta2: 0.99, warmup: 50, weight_decay: 0.3, clip: 1}
ema: {enabled: true, decay: 0.998}
sampling: {respacing: 5, guidance: 1, clamp: true}
