# Clothes like a given thumbnail.
conditional: false
augment: none
features: {extractor: pixels}
instances: {neighbours: 10, keep: 1000, selection: random}
