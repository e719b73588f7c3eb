# Published: unlabelled ImageNet at 256 px, on 32 GPUs.
extends: imagenet-128
micro_batch: 16
data: {resolution: 256}
features: {mirror: false}
