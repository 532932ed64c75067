"""Makes the checkpoint that a model's cells load, and finds out what they need to know of it."""
