# Published: FastGAN at 256 px. It also suits a few hundred photos of your own.
steps: 25000 kimg
batch: 64
micro_batch: 16
log_every: 4 kimg
preview_every: 200 kimg
data: {resolution: 256}
