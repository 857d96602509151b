"""Sparse attention within an error budget: a sample of queries decides each head's order and density."""
