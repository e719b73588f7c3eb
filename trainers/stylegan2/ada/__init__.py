"""Adaptive discriminator augmentation: the pipeline, and the controller of its strength."""
