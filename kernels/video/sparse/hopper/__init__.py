"""Sparse attention in Gluon, for Hopper."""
