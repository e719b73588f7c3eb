# On thumbnail features.
features: {extractor: pixels, size: 4, mirror: true, batch: 500}
instances: {neighbours: 5, keep: 16}
