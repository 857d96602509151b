"""Checking: the error rule, one trial of a provider, and the suite and audit built on trials."""
