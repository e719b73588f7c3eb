# A tiny model on thumbnail features that uses every part of the step, for tests.
steps: 12
batch: 8
micro_batch: 2
log_every: 1
preview_every: 0
conditional: true
data: {mirror: true}
features: {extractor: pixels, size: 4, mirror: true, embedding: 8, batch: 500}
instances: {neighbours: 5, keep: 16}
classes: {real: tempered, fake: balanced}
generator: {width: 4, multipliers: [4, 2, 2, 1], attention: [16], latent: 16, embedding: 8}
discriminator: {width: 4, multipliers: [1, 2, 2, 2]}
g_optimizer: {lr: 1e-3, ortho: 1e-4}
d_optimizer: {lr: 1e-3}
d_steps: 2
augment: [color, translation, cutout]
ema: {decay: 0.9, start: 3}
standing_batches: 2
scores: {every: 3, extractor: pixels, size: 2, count: 40, reference_count: 100, batch: 16}
