# With a chain that has noise from the start.
strength: {p: 0.4, interval: 2, kimg: 0.2}
