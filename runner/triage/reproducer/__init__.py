"""Writes a folder that shows a finding without the runner."""
