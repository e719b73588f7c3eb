"""One step, which is the same on any number of ranks. With engine/, this is the core."""
