# Published: CIFAR-10.
extends: fastgan
steps: 50000 kimg
data: {resolution: 32}
