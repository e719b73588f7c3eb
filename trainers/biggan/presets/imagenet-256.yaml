# Published: ImageNet at 256 px, on 32 GPUs.
extends: imagenet-128
micro_batch: 16
data: {resolution: 256, mirror: false}
generator: {width: 64}
discriminator: {width: 64}
