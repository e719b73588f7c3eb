# Published: long-tailed ImageNet with classes at 64 px, on 1 GPU.
extends: imagenet-classes-64
batch: 128
micro_batch: 128
features: {mirror: false}
instances: {neighbours: 5}
g_optimizer: {lr: 1e-5}
d_optimizer: {lr: 1e-3}
augment: [translation]
