"""Merging attention states: the output and log-sum-exp of attention over disjoint sets of keys."""
