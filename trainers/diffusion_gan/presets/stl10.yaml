# The paper's STL-10, at 64 px.
extends: cifar
steps: 50000 kimg
micro_batch: 16
data: {resolution: 64}
discriminator: {architecture: resnet}
r1: {gamma: 0.05}
path_length: {weight: 2}
style_mixing: 0.9
