# The ADA paper's FFHQ and LSUN Cat, at 256 px.
extends: paper512
data: {resolution: 256}
generator: {channel_base: 16384}
discriminator: {channel_base: 16384}
r1: {gamma: 1}
