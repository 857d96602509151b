"""Prefill and mixed batches: `paged_attention`."""
