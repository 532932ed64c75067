"""Finds where a failing cell first goes wrong, from further runs with hooks on its modules."""
