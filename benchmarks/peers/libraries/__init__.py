"""A step of Trainer, Accelerate and Lightning, as they are and under anyrank."""
