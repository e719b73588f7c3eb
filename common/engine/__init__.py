"""One attempt at a run: plan, restore, loop, save, end. It imports no feature."""
