"""The Trainer interface, the step and the one loop."""
