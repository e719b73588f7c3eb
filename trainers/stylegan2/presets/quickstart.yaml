# A small model that learns the bundled clothes in minutes on two CPU cores.
steps: 2200
batch: 32
micro_batch: 16
log_every: 100
preview_every: 500
conditional: true
data: {mirror: false}
generator:
  {channel_base: 256, channel_max: 32, latent: 64, w_width: 64, mapping_layers: 2, clamp: null}
discriminator: {channel_base: 256, channel_max: 32, label_layers: 0, clamp: null}
g_optimizer: {lr: 0.01}
d_optimizer: {lr: 0.01}
r1: {gamma: 0.5}
path_length: {weight: 0}
style_mixing: 0
ema: {kimg: 2, ramp: 0.05}
strength: {kimg: 30}
