"""Decoding behind a prefix that the whole batch shares."""
