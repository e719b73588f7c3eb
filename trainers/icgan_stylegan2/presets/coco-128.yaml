# Published: COCO at 128 px, on 2 GPUs.
extends: auto
steps: 100000 kimg
batch: 64
micro_batch: 32
data: {resolution: 128, mirror: true}
features: {mirror: true}
instances: {neighbours: 5}
r1: {gamma: 0.05}
augment: none
scores: {every: 200 kimg, patience: 19}
