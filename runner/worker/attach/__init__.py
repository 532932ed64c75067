"""Runs the probes inside the user's own training processes, with no change to the script.

worker/inject/ calls `install` in each `*_hooks` module, once its library is imported. Those wrap the library's
functions, and report to the process's one `job.ObservedJob`.
"""
