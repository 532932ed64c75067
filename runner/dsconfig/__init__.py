"""Reads and checks the user's own DeepSpeed configs, on which each cell's settings are overlaid."""
