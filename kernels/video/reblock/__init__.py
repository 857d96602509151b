"""Reblocking: reordering the tokens of each head, so that every 64 are alike in what attention sees."""
