# Published: long-tailed ImageNet at 64 px, on 1 GPU.
extends: imagenet-64
batch: 128
micro_batch: 128
g_optimizer: {lr: 1e-5}
d_optimizer: {lr: 1e-3}
augment: [translation]
classes: {fake: data}
