"""What a cell does. To add a scenario, write a module with `run(context, spec, rows)` and name it here.

The reference runs the same scenario as the cell, with plain PyTorch as its driver.
"""

SCENARIOS = ("train", "eval_first")
