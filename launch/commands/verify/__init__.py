"""anyrank verify: the promise, checked for any trainer."""
