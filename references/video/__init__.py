"""Sparse attention for video."""
