# Published: unlabelled ImageNet at 128 px, on 32 GPUs.
extends: imagenet-64
batch: 2048
micro_batch: 64
data: {resolution: 128}
generator: {width: 96, attention: [64]}
discriminator: {width: 96, attention: [64]}
g_optimizer: {lr: 4e-5}
