"""Judges a user's command by what the probes recorded inside it. judge/logs/ judges what it logged itself."""
