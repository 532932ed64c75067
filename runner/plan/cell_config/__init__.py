"""Builds each cell's DeepSpeed config, from our own defaults or over the user's config."""
