"""Takes: recordings of sound, each with the motion that goes with it."""
