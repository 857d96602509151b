"""Multi-token attention (arXiv 2504.00927)."""
