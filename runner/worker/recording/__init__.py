"""Turns what a driver reports of its progress into records: by running the probes, or by timing the steps."""
