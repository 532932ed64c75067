"""report.html: one file that needs no network, and can be read without its script."""
