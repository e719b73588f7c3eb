# A start for your own pictures, at any data.resolution (256 unless you set it).
extends: stylegan2
batch: auto
micro_batch: auto
data: {resolution: 256}
generator: {channel_base: auto, mapping_layers: 2}
discriminator: {channel_base: auto}
g_optimizer: {lr: auto}
d_optimizer: {lr: auto}
r1: {gamma: auto}
ema: {kimg: auto, ramp: 0.05}
