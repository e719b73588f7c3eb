# The benchmark: 64 px, fully grown, batch 4, 16 x 16 rays.
steps: 33
batch: 4
micro_batch: 4
log_every: 1
data: {resolution: 64}
generator:
  {latent: 64, w_width: 64, mapping_layers: 2, rendered: 16, features: 64, field_width: 64,
   background_width: 32, channel_base: 2048, channel_max: 64}
discriminator: {channel_base: 2048, channel_max: 64}
r1: {gamma: 0.5}
growth: {start: 0, end: 0}
nerf_path: {grid: 8}
