# Published: COCO at 256 px, on 2 GPUs.
extends: coco-128
batch: 32
micro_batch: 16
data: {resolution: 256}
g_optimizer: {lr: 0.003}
d_optimizer: {lr: 0.003}
r1: {gamma: 0.5}
