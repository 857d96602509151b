"""The whole multi-token attention of arXiv 2504.00927, from q, k and v."""
