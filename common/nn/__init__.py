"""Layers and helpers whose state stays equal on every rank."""
