"""Disturbs real sweeps at random moments, and checks that the same command then ends as if nothing had happened."""
