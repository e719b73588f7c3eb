"""For scripts that are written with Accelerate. The Trainer builds on `state` too."""
