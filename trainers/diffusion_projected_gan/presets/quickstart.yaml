# With a controller that is quick enough for so short a run.
strength: {kimg: 30}
steps: 1400
augment: []
