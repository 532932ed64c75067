"""From pins to a lock, and from a lock to an environment."""
