"""Programs that use anyrank from outside. The tests run them."""
