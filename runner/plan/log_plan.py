"""The plan for comparing two logs: one cell, which is its own control, and nothing to run."""

from __future__ import annotations

from runner.plan.axes import BUILT_IN
from runner.plan.cells import Cell, LogComparison, Plan

CELL_ID = "logs"
_MIN_STEPS = 2


def plan(steps: int, repeats: int) -> Plan:
    """Builds the plan for logs of `steps` steps. A log is one rank's, and does not say what it was trained with."""
    cell = Cell(
        id=CELL_ID,
        reference_group=CELL_ID,
        axes=BUILT_IN.defaults | {"scenario": "command"},
        shown=[],
        ranks=1,
        global_batch=1,
        micro_batch=1,
        max_grad_norm=0.0,
        autocast=False,
        ds_config=None,
    )
    return Plan(
        logs=LogComparison(repeats=repeats),
        cells=[cell],
        controls={CELL_ID: cell},
        reference="control",
        steps=max(_MIN_STEPS, steps),
        skipped=[],
        models={},
        coverage=None,
        device="cpu",
        procs_per_node=1,
        seq_len=0,
        seed=0,
        data=None,
        recipe=None,
    )
