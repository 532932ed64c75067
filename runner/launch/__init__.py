"""Where jobs run. To add a launcher, implement `Launcher` in a new file and name it in `registry.py`."""
