# A first look at a few hundred photos of your own: 32 px, in minutes on a CPU.
extends: quickstart
steps: 1000
preview_every: 250
start_at_mean: false
data: {mirror: true}
augment: [color, translation, cutout]
