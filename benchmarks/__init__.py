"""Measurements of the judge on real runs. They drive the runner from its command line, as a user does."""
