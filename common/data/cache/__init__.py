"""Prepared data, kept under names that follow from its contents."""
