"""Makes a folder from which the runner and its stacks install with no network."""
