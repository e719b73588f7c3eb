# The ADA paper's BreCaHAD and AFHQ, at 512 px.
extends: stylegan2
batch: 64
micro_batch: 8
data: {resolution: 512}
discriminator: {group: 8}
g_optimizer: {lr: 0.0025}
d_optimizer: {lr: 0.0025}
r1: {gamma: 0.5}
ema: {kimg: 20}
