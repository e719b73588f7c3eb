# A tiny model on random features that uses every part of the step, for tests.
steps: 12
batch: 8
micro_batch: 2
log_every: 1
preview_every: 0
conditional: true
generator: {latent: 8, width: 1}
discriminator: {widths: [4, 4, 4, 4]}
features: {network: random, size: 64, mixing: 4}
ema: {kimg: 0.02, ramp: 0.5}
