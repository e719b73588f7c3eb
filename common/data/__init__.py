"""Datasets of any kind, the order of their samples, prefetching and the cache."""
