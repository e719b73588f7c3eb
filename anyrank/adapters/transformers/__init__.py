"""For scripts that use transformers' Trainer, or those of TRL."""
