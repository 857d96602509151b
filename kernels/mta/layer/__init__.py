"""The whole multi-token attention layer, from q, k and v."""
