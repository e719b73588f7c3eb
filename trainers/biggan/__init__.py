"""BigGAN, class-conditional or unconditional."""
