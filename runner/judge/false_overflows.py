"""Finds a race that fp16 hides.

A race can make a gradient infinite or NaN. fp16 takes that for an overflow and skips the step, and the reference then
skips it too. So a cell that runs as production does may skip only what its probed cell skips.
"""

from __future__ import annotations

from runner.judge import findings, outcomes
from runner.judge.findings import Subject
from runner.judge.outcomes import Ruling
from runner.judge.references import skipped_steps
from runner.plan.cells import Cell, Plan
from runner.store.attempt import Attempt, Evidence

_AXES_THAT_A_TWIN_CHANGES = ("run_as", "scenario", "resume_from")
_BY_ROUNDING = 1  # a gradient at the very limit of fp16 can overflow in one run and not in the next
_NO_OTHER_RUN = (
    "It skipped steps as fp16 overflows, and no probed run or baseline shows whether a race caused that. Run it with "
    "matrix.run_as=probed,production matrix.resume_from=step."
)


def add(ruling: Ruling, plan: Plan, evidence: Evidence, cell: Cell, stack: str, baseline: str) -> Ruling:
    """Holds the steps that a twin skipped on `stack` to its probed cell's, or failing that to the baseline's twin."""
    if not cell.as_production or cell.axes["precision"] != "fp16":
        return ruling
    usual_runs = [run for other in _probed_cells(plan, cell) for run in _finished(evidence, stack, other)]
    against = "its probed cell" if usual_runs else "the baseline"
    if not usual_runs and stack != baseline:
        usual_runs = _finished(evidence, baseline, cell)
    runs = _finished(evidence, stack, cell)
    if not runs:
        return ruling

    worst = max(runs, key=lambda run: len(_skipped(cell, run)))
    skipped = _skipped(cell, worst)
    if not usual_runs:
        return outcomes.with_findings(ruling, [], gap=_NO_OTHER_RUN if skipped else "")
    usual = _skipped(cell, usual_runs[0])
    first_difference = min(skipped ^ usual, default=None)
    if first_difference is None:
        return ruling
    if len(skipped) > len(usual) + _BY_ROUNDING:
        finding = findings.of_extra_skips(Subject(worst, cell, against), skipped, usual, against)
        sometimes = any(_skipped(cell, run) == usual for run in runs)
        return outcomes.with_findings(
            ruling, [finding], sometimes, outcome="fail" if stack == baseline else "regression"
        )
    if first_difference in usual:
        return ruling
    gap = (
        f"It skipped step {first_difference} as an fp16 overflow, and {against} did not. That is a race, or a gradient "
        "at the very limit of fp16. To tell which, run it with another seed=."
    )
    return outcomes.with_findings(ruling, [], gap=gap)


def _probed_cells(plan: Plan, twin: Cell) -> list[Cell]:
    """Those that train on the twin's batches, with its settings."""
    settings = {name: value for name, value in twin.axes.items() if name not in _AXES_THAT_A_TWIN_CHANGES}
    return [
        cell
        for cell in plan.cells
        if cell.has_costs
        and not cell.shuffles
        and cell.reference_group == twin.reference_group
        and settings.items() <= cell.axes.items()
    ]


def _finished(evidence: Evidence, stack: str, cell: Cell) -> list[Attempt]:
    return [attempt for attempt in evidence.of(stack, cell.id) if attempt.status == "ok"]


def _skipped(cell: Cell, attempt: Attempt) -> set[int]:
    return set(skipped_steps(cell, attempt.measured))
