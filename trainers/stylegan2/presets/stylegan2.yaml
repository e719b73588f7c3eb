# The StyleGAN2 paper's configuration F, at 1024 px.
steps: 25000 kimg
batch: 32
micro_batch: 4
precision: fp16
log_every: 4 kimg
preview_every: 200 kimg
save_every: 200 kimg
data: {resolution: 1024}
