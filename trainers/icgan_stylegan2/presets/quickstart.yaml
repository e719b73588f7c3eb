# Clothes of a class that are like a given thumbnail.
augment: none
features: {extractor: pixels}
instances: {neighbours: 10, keep: 1000, selection: random}
