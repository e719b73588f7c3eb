# The ADA paper's CIFAR-10. Add --set conditional=true to use its classes.
extends: paper512
steps: 100000 kimg
micro_batch: 32
data: {resolution: 32}
generator: {mapping_layers: 2}
discriminator: {architecture: orig, group: 32}
r1: {gamma: 0.01}
path_length: {weight: 0}
style_mixing: 0
ema: {kimg: 500, ramp: 0.05}
