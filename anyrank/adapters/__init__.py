"""Gives the promise to scripts for other libraries. They use only the public API."""
