"""Diffusion-GAN's chain together with InsGen's contrastive terms."""
