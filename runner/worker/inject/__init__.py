"""Runs at the start of each Python process of the user's command.

This folder goes on the command's PYTHONPATH, where Python finds `sitecustomize`. See also protocol/startup_hook.py.
"""
