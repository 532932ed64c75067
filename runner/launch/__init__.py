"""Launchers, which run jobs. To add one, implement `Launcher` in a new file and list it in `registry.py`."""
