"""Diffusion-ProjectedGAN (Wang et al., 2023)."""
