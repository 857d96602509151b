"""Figures from stored rows: which cases go where, what is shown of them, and how it is drawn."""
