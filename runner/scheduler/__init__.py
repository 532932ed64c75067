"""A run is rounds: see what the store lacks, launch that, and look again."""
