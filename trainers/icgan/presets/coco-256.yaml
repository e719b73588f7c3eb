# Published: COCO at 256 px, on 16 GPUs.
extends: coco-128
micro_batch: 16
data: {resolution: 256}
d_optimizer: {lr: 1e-4}
