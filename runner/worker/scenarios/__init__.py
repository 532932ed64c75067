"""What a cell does. Each scenario is a module with `run(context, spec, rows)`, named in protocol/scenarios.py."""
