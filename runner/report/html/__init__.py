"""report.html: one file, which asks nothing of a network and reads without its script."""
