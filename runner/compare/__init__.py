"""Makes one run folder of two runs, or of two logs, so that the judge and the reports need know nothing of it."""
