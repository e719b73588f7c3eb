# Published: with half of FastGAN's convolutions.
extends: fastgan
generator: {lite: true}
