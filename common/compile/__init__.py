"""The `compile` setting: traced phases, and compiled modules."""
