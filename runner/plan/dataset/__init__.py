"""Reads the training text that `data=` names."""
