# The paper's faces, at 512 px.
steps: 25000 kimg
batch: 64
micro_batch: 8
precision: fp16
log_every: 4 kimg
preview_every: 40 kimg
save_every: 200 kimg
data: {resolution: 512}
discriminator: {group: 8}
g_optimizer: {lr: 0.0025}
d_optimizer: {lr: 0.0025}
r1: {gamma: 0.5}
ema: {kimg: 20}
