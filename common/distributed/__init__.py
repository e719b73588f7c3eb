"""Finding the other processes, talking to them, and noticing when one fails."""
