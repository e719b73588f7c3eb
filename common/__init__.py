"""What every trainer shares: processes, the step, the loop, runs and data."""
