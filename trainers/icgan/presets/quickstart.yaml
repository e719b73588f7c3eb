# A small model that learns clothes like a given thumbnail, in minutes on two CPU cores.
steps: 1100
batch: 32
micro_batch: 16
log_every: 50
preview_every: 250
features: {extractor: pixels, embedding: 32}
instances: {neighbours: 10, keep: 200}
generator: {width: 8, multipliers: [8, 4, 2, 1], latent: 48, embedding: 32, spectral_norm: false}
discriminator: {width: 8, multipliers: [1, 2, 4, 8], pooling_blocks: 4, spectral_norm: false}
g_optimizer: {lr: 1e-3, beta2: 0.99}
d_optimizer: {lr: 1e-3, beta2: 0.99}
ema: {decay: 0.99, start: 50}
standing_batches: 32
