"""Diffusion-GAN (Wang et al., 2023): the discriminator sees pictures through a diffusion chain."""
