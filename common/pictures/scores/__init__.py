"""Feature extractors, and the scores that are computed from their features."""
