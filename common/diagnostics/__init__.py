"""Hooks that look at a run and change nothing: lint, spot checks, replay, profiles, real.png."""
