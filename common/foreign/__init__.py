"""Models that come from other projects, and models that go to them."""
