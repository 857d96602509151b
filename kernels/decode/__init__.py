"""Paged flash decoding."""
