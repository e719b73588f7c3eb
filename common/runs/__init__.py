"""The run folder: checkpoints, status, metrics and the lease."""
