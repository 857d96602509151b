"""Attention over a paged KV cache. The modules at this level serve any paged kernel."""
