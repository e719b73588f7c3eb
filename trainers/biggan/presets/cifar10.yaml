# BigGAN-PyTorch's CIFAR-10 recipe.
steps: 500 epochs
batch: 50
micro_batch: 50
data: {channels: 3}
generator: {latent: 128, hierarchical: false, shared_embedding: false, init: N02, spectral_eps: 1e-8}
discriminator: {init: N02, spectral_eps: 1e-8}
g_optimizer: {lr: 2e-4, eps: 1e-8}
d_optimizer: {lr: 2e-4, eps: 1e-8}
d_steps: 4
ema: {start: 1000}
