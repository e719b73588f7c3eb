# The benchmark: a body model of 2 layers on 120 frames, with audio tokens of width 1024.
extends: body
steps: 20
batch: 1
log_every: 1
scores: {every: 0}
data: {window: 120, shortest: null}
features: {kind: mel, bands: 512}
model: {layers: 2}
