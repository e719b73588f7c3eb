"""anyrank doctor: of one process, of ranks that a launcher started, or of ranks that it starts."""
