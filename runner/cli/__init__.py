"""Verbs, progress and exit statuses. Nothing outside this package prints."""
