"""The checks that hold ordinary code to the promise, or stop it."""
