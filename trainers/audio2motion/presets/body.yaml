# audio2photoreal's body model, with wav2vec2 in place of its encoder.
extends: face
data: {part: body}
features: {kind: wav2vec2}
model: {width: 256, layers: 6, audio_layers: 0, keyframes: true, smoothing: true}
velocity_weight: 2
sampling: {guidance: 2}
