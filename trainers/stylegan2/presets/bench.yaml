# The benchmark: 32 px colour, up to 128 channels, batch 16, a fixed strength of 0.5.
steps: 33
batch: 16
micro_batch: 16
log_every: 1
data: {channels: 3}
generator: {channel_base: 2048, channel_max: 128, mapping_layers: 2}
discriminator: {channel_base: 2048, channel_max: 128}
strength: {control: fixed, p: 0.5}
