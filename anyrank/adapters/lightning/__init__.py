"""For scripts that use Lightning, under either of its names."""
