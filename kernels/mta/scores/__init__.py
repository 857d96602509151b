"""Multi-token attention on scores."""
