# The noise makes a step dearer.
steps: 1400
