"""Weights and token rows. They are made once, in files that every stack can read."""
