"""One training step, the same on any number of processes. It knows no run folder or Trainer."""
