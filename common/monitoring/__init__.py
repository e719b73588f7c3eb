"""What is shown of a run: messages, trackers and traces."""
