"""The two ways in, `Trainer` and `Run`, and the wiring of features into the engine."""
