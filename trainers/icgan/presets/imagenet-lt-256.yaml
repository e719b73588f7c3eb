# Published: long-tailed ImageNet with classes at 256 px, on 8 GPUs.
extends: imagenet-lt-128
micro_batch: 16
data: {resolution: 256}
