"""Turns a finding into a bug report: where it began, which settings it needs, and a script that shows it."""
