"""The life of a run: from flags to settings, an attempt, and its loop."""
