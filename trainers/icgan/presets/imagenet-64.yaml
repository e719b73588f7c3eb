# Published: unlabelled ImageNet at 64 px, on 1 GPU.
steps: 3000 epochs
batch: 256
micro_batch: 256
data: {resolution: 64, channels: 3, mirror: true}
features: {mirror: true}
generator: {attention: [32]}
discriminator: {attention: [32]}
