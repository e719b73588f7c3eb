"""IC-GAN: BigGAN conditioned on the features of a real picture, and optionally on a class."""
