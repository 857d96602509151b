"""Decoding for multi-head latent attention (MLA)."""
