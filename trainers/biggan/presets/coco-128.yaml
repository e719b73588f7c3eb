# Published: COCO at 128 px without labels, on 4 GPUs.
extends: imagenet-128
conditional: false
batch: 256
generator: {width: 48}
discriminator: {width: 48}
d_steps: 2
augment: [translation]
