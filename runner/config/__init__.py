"""Reads Hydra's config files into typed settings, within limits on their size."""
