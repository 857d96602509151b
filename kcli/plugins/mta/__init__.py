"""The plugins of multi-token attention."""
