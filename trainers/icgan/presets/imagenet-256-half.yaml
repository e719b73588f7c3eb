# Published: the same at 256 px with narrower networks.
extends: imagenet-256
features: {mirror: true}
generator: {width: 64}
discriminator: {width: 64}
g_optimizer: {lr: 1e-4}
d_steps: 2
