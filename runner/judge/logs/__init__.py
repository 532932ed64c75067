"""Judges a job that is known only by its log. `comparison` is the way in, and docs/logs.md explains the method."""
