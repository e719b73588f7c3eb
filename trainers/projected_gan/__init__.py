"""ProjectedGAN (Sauer et al., 2021) with the generator of FastGAN (Liu et al., 2021)."""
