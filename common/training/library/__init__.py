"""A run whose loop belongs to a library. The adapters in `anyrank/adapters` build on it."""
