"""anyrank replay: one step of a run again, micro-batch by micro-batch."""
