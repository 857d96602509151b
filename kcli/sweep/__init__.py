"""Benchmarking many cases: planning them, sharing them among ranks, and surviving each in a worker."""
