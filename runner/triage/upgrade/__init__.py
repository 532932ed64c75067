"""Finds the newest set of versions that qualifies for a job."""
