# A tiny model that uses every part of the step, for tests. Its two fades are steps 3-4 and 5-7.
steps: 12
batch: 8
micro_batch: 2
log_every: 1
preview_every: 4
generator:
  {latent: 8, w_width: 8, mapping_layers: 2, rendered: 8, frequencies: 2, features: 6,
   field_width: 8, field_layers: 2, background_width: 4, background_layers: 2,
   background_latent: 4, channel_base: 128, channel_max: 8}
discriminator: {channel_base: 128, channel_max: 8}
rendering: {samples: 4, background_samples: 2}
r1: {gamma: 0.1, interval: 6}
ema: {kimg: 0.02}
growth: {start: 1, end: 7}
nerf_path: {grid: 4}
