"""What a checkpoint holds, and how that is captured, compared and restored."""
