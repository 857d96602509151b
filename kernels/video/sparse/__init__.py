"""Attention on reblocked tokens: exact on the best blocks, and through one summary key on each other."""
