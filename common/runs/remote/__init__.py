"""Runs that live in a bucket, or at any other fsspec address."""
