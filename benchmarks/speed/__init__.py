"""`make bench`: how fast a step is, and what the toolkit itself costs."""
