# A small model that learns the bundled clothes in a quarter of an hour on two CPU cores.
# It fetches ResNet-18.
steps: 2200
batch: 16
micro_batch: 8
log_every: 50
preview_every: 500
data: {mirror: false}
start_at_mean: true
generator: {latent: 64, width: 8, lite: true}
discriminator: {widths: [16, 32, 32, 64]}
features: {network: resnet18, size: 64, mixing: 16}
g_optimizer: {lr: 0.002}
d_optimizer: {lr: 0.001}
augment: [translation]
ema: {kimg: 0.5}
