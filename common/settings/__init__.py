"""Typed settings, and the layers they are resolved from."""
