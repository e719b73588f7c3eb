"""When a rank fails: noticing it, finding out who is left, and going on without it."""
