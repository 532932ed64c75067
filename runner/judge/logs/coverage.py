"""Whether two logs cover the same steps and series, so that a pass would mean something."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from runner.formatting import count
from runner.judge.logs.difference import Steps, scatter, stretches
from runner.store.attempt import Attempt

COMPARED_LOGS = "the logs' own"  # the `inputs` of an attempt that `compare` made of a log

_HOLES = 0.01  # the share of a curve's points that a log may lack, as where printed lines ran into each other
_FEWEST_AFTER_A_RESUME = 10
_LONG_STEPS = 1000  # a baseline of that many steps and points stands for a run by itself
_LONG_POINTS = 100
_RISE = 0.04


@dataclass
class LogCoverage:
    """What one log lacks of another."""

    missing: dict[str, int] = field(default_factory=dict)  # by measure, the first step that it lacks. 0 for all
    gap: str | None = None  # why the steps that they share are not enough
    notes: list[str] = field(default_factory=list)


def is_training_curve(name: str) -> bool:
    """Whether the measure is a loss of any kind, or the gradient norm."""
    return name.partition(".")[0] in ("loss", "mean_rank_loss", "eval_loss", "grad_norm")


def of(attempt: Attempt, reference: Attempt, steps_asked: int | None) -> LogCoverage:
    """Two runs of one command must log alike. Two logs that `compare` is given may be of other tools and lengths."""
    coverage = LogCoverage()
    is_given = attempt.facts["inputs"] == COMPARED_LOGS
    steps = attempt.traces["loss"].step_array
    reference_steps = reference.traces["loss"].step_array
    first_step = 0
    if is_given and _may_begin_later(steps, reference_steps):
        first_step = int(steps[0])
    if steps[0] < reference_steps[0] or (is_given and steps[0] > reference_steps[0]):
        later_start = max(steps[0], reference_steps[0])
        coverage.notes.append(f"One log begins at step {later_start:,}, as after a resume. No earlier step is judged.")

    if unmatched := _steps_in_its_holes(steps, reference_steps):
        coverage.notes.append(f"The baseline lacks {count(unmatched, 'step')} of the other log, which are not judged.")

    holes = 0.0 if attempt.facts.get("may_drop_nans", True) else _HOLES
    is_of_another_tool = is_given and _tool(attempt) != _tool(reference)
    for name, trace in reference.traces.items():
        if not is_training_curve(name):
            continue
        if name not in attempt.traces:
            if trace.steps[-1] >= first_step and not is_of_another_tool:
                coverage.missing[name] = 0
            continue
        wanted = trace.step_array[trace.step_array >= first_step]
        has = attempt.traces[name].step_array
        lacking = wanted[:0] if np.array_equal(wanted, has) else np.setdiff1d(wanted, has, assume_unique=True)
        if len(lacking) and (lacking[-1] == wanted[-1] or len(lacking) > holes * len(wanted)):
            coverage.missing[name] = int(lacking[0])
        elif len(lacking) and name == "loss":
            coverage.notes.append(f"The log lacks {count(len(lacking), 'step')} of the baseline's.")

    if steps[-1] > reference_steps[-1] and is_given and _may_go_on(attempt, reference):
        coverage.notes.append(
            f"The baseline ends at step {reference_steps[-1]:,} of {steps[-1]:,}. "
            "After that, the loss was only checked to be finite and not to rise."
        )
    else:
        coverage.gap = _why_too_short(attempt, reference, steps_asked)
    if coverage.gap is None and reference_steps[0] > steps[0] and not _may_begin_later(reference_steps, steps):
        coverage.gap = (
            f"the run that it is held to begins only at step {reference_steps[0]}, which leaves too few points; "
            "give that run's whole log"
        )
    if coverage.gap is None and "loss" in coverage.missing:
        coverage.gap = (
            f"it has no loss at step {coverage.missing['loss']}, where the other run has; check whether it was NaN"
        )
    return coverage


def _steps_in_its_holes(steps: Steps, reference_steps: Steps) -> int:
    """How many of the steps between the reference's first and last it has not logged."""
    within = steps[(steps >= reference_steps[0]) & (steps <= reference_steps[-1])]
    return 0 if np.array_equal(within, reference_steps) else len(np.setdiff1d(within, reference_steps))


def _tool(attempt: Attempt) -> tuple[str | None, str | None]:
    return attempt.facts.get("log_format"), attempt.facts.get("logged_as", {}).get("loss")


def _may_begin_later(steps: Steps, reference_steps: Steps) -> bool:
    """It lacks only a first line, as without `logging_first_step`, or enough of it is left."""
    lacking = int(np.searchsorted(reference_steps, steps[0]))
    return lacking <= 1 or len(reference_steps) - lacking >= _FEWEST_AFTER_A_RESUME


def _may_go_on(attempt: Attempt, reference: Attempt) -> bool:
    loss = attempt.traces["loss"]
    shared = int(np.searchsorted(loss.step_array, reference.traces["loss"].steps[-1], side="right"))
    if shared < _LONG_POINTS or loss.steps[shared - 1] < _LONG_STEPS:
        return False
    last_shared = loss.sizes[shared - shared // 10 : shared, 0]
    rest = loss.sizes[shared:, 0]
    level = float(np.median(last_shared))
    highest = max(np.median(rest[start:stop]) for start, stop in stretches(len(rest), 5))
    allowed = level + _RISE * abs(level) + scatter(last_shared)
    blows_up = (rest > allowed + abs(level) + 4 * scatter(last_shared)).sum() >= min(3, len(rest))
    return bool(highest <= allowed and not blows_up)


def _why_too_short(attempt: Attempt, reference: Attempt, steps_asked: int | None) -> str | None:
    steps = attempt.traces["loss"].step_array
    last_step = int(steps[-1])
    reference_end = reference.traces["loss"].steps[-1]
    if last_step > reference_end:
        held_to = f"the run that it is held to only {reference_end}"
        return f"it logs {last_step} steps, and {held_to}; find why that one stops, or cut the longer log"
    if last_step < 2:
        return "it logs only its first loss, which is from before any update; log at every step"
    if last_step < reference_end:
        return f"its log ends at step {last_step} of {reference_end}; find why it stops, or cut the longer log"
    interval = int(np.diff(steps, prepend=0).max())
    if steps_asked and last_step + interval <= steps_asked and not attempt.facts.get("steps_counted"):
        return f"its log ends at step {last_step} of {steps_asked}; find why it stops, or lower steps"
    return None
