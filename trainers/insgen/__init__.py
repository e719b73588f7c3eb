"""InsGen (Yang et al., 2021): the discriminator also learns to tell single pictures apart."""
