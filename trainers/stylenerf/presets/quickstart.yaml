# A small model that learns the bundled toy heads in minutes on two CPU cores.
steps: 3600
batch: 16
micro_batch: 8
log_every: 100
preview_every: 500
scores: {every: 500, extractor: pixels, count: 500, reference_count: 1000}
generator:
  {latent: 32, w_width: 32, mapping_layers: 2, rendered: 16, frequencies: 4, features: 16,
   field_width: 32, field_layers: 4, density_gain: 8, ball_density: 100, ball_radius: 0.14,
   background_width: 8, background_layers: 1, background_latent: 4,
   channel_base: 512, channel_max: 16, clamp: null}
discriminator: {channel_base: 256, channel_max: 32, clamp: null}
camera: {yaw: [-0.4, 0.4], polar: [1.42, 1.72], fov: 24, depth: [0.8, 1.2]}
rendering: {samples: 7, background_samples: 2}
g_optimizer: {lr: 0.008}
d_optimizer: {lr: 0.008}
r1: {gamma: 0.5}
path_length: {weight: 0}
style_mixing: 0
ema: {kimg: 1, ramp: 0.05}
growth: {start: 2000, end: 2500}
nerf_path: {grid: 8}
mesh: {level: 15}
