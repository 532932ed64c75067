"""From a finding to a bug report: where it began, what it needs, and a script that shows it."""
