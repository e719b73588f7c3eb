# A tiny model that uses every part of the step, for tests.
steps: 12
batch: 8
micro_batch: 2
log_every: 1
preview_every: 0
conditional: true
data: {mirror: true}
generator: {channel_base: 128, channel_max: 8, latent: 8, w_width: 8, mapping_layers: 2}
discriminator: {channel_base: 128, channel_max: 8, label_layers: 1}
r1: {gamma: 0.1, interval: 6}
ema: {kimg: 0.02, ramp: 0.5}
augment: bgc
strength: {p: 0.4, interval: 2, kimg: 0.2}
