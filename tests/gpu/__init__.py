"""`make test-gpu`. It needs no network, no extra and no installation of anyrank."""
