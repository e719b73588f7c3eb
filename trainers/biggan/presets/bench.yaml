# The benchmark: 32 px colour, width 32, batch 32.
steps: 20
batch: 32
micro_batch: 16
log_every: 1
data: {channels: 3}
generator: {width: 32}
discriminator: {width: 32}
ema: {start: 0}
