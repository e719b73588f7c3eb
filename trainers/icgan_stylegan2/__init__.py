"""IC-GAN (Casanova et al., 2021) on StyleGAN2."""
