# The ADA paper's MetFaces, at 1024 px.
extends: stylegan2
r1: {gamma: 2}
