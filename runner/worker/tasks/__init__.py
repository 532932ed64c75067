"""The entry point of each kind of task: a module with `run(context, spec)`, named in `runtime/rank.py`."""
