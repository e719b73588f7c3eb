# The paper's faces, at 1024 px.
extends: ffhq
batch: 32
micro_batch: 4
data: {resolution: 1024}
discriminator: {group: 4}
g_optimizer: {lr: 0.002}
d_optimizer: {lr: 0.002}
r1: {gamma: 2}
ema: {kimg: 10}
