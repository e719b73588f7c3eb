# A tiny model that uses every part of the step, for tests.
contrast: {real_queue: 20, fake_queue: 12, momentum: 0.9}
