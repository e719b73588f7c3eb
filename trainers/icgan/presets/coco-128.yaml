# Published: COCO at 128 px, on 4 GPUs.
extends: imagenet-128
batch: 256
instances: {neighbours: 5}
generator: {width: 48}
discriminator: {width: 48}
g_optimizer: {lr: 1e-4}
d_optimizer: {lr: 4e-4}
augment: [translation]
