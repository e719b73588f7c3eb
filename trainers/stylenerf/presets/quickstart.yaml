# A small model that learns the bundled toy heads in minutes on two CPU cores.
steps: 5000
batch: 16
micro_batch: 8
log_every: 100
preview_every: 500
scores: {every: 1000, extractor: pixels, count: 500, reference_count: 1000}
generator:
  {latent: 32, w_width: 32, mapping_layers: 2, rendered: 16, frequencies: 5, features: 16,
   field_width: 32, field_layers: 3, background_width: 8, background_layers: 1,
   background_latent: 4, channel_base: 512, channel_max: 16, clamp: null}
discriminator: {channel_base: 256, channel_max: 32, clamp: null}
camera: {yaw: [-0.5, 0.5], polar: [1.37, 1.77], fov: 24, depth: [0.76, 1.24]}
rendering: {samples: 8, background_samples: 2}
g_optimizer: {lr: 0.01}
d_optimizer: {lr: 0.005}
r1: {gamma: 1}
path_length: {weight: 0}
style_mixing: 0
ema: {kimg: 1, ramp: 0.05}
growth: {start: 2500, end: 3500}
nerf_path: {grid: 8}
