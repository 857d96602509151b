"""Adapters that run other engines' models on the kernels. Each imports its own engine, and only that."""
