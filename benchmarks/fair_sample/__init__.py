"""How a sweep does on fixes that were drawn at random, and that did not shape it."""
