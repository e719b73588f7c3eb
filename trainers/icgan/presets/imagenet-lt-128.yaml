# Published: long-tailed ImageNet with classes at 128 px, on 2 GPUs.
extends: imagenet-lt-64
micro_batch: 64
data: {resolution: 128}
generator: {attention: [64]}
discriminator: {attention: [64]}
g_optimizer: {lr: 1e-4}
d_optimizer: {lr: 1e-4}
d_steps: 2
