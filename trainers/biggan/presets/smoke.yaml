# A tiny model that uses every part of the step, for tests.
steps: 12
batch: 8
micro_batch: 2
log_every: 1
preview_every: 0
data: {mirror: true}
generator: {width: 4, multipliers: [4, 2, 2, 1], attention: [16], latent: 16, embedding: 8}
discriminator: {width: 4, multipliers: [1, 2, 2, 2]}
g_optimizer: {lr: 1e-3, ortho: 1e-4}
d_optimizer: {lr: 1e-3}
d_steps: 2
augment: [color, translation, cutout]
ema: {decay: 0.9, start: 3}
standing_batches: 2
