# BigGAN-deep's recipe for ImageNet at 128 px. The original never trained it to the end.
extends: imagenet-128
micro_batch: 256
generator: {architecture: deep, width: 128, latent: 128}
discriminator: {architecture: deep, width: 128}
d_steps: 1
