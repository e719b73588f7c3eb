"""Tests that need torchvision. `make test-inception` runs them in an environment of its own."""
