"""Searching a plugin's space of configs, and storing the winner."""
