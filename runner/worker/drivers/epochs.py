"""Where a run is interrupted for a resume, and how long an epoch is for the drivers that have a data loader."""

from __future__ import annotations

from ...protocol.task_specs import TrainingSpec
from ..inputs.rows import STEPS_IN_AN_UNEVEN_EPOCH

_STEPS_WITH_OWN_SAMPLER = 2


def break_step(spec: TrainingSpec) -> int:
    """The step after which the checkpoint is saved."""
    return spec.steps // 2


def shuffles(spec: TrainingSpec) -> bool:
    """Whether the library's own sampler orders the rows."""
    return spec.scenario == "resume" and spec.resume_from == "epoch"


def steps_per_epoch(spec: TrainingSpec) -> int:
    """One epoch in the given order, or short shuffled ones that put the break in the middle of the second."""
    if spec.loop == "own_sampler":
        return _STEPS_WITH_OWN_SAMPLER
    if spec.loop == "uneven_epochs":
        return STEPS_IN_AN_UNEVEN_EPOCH
    return round(break_step(spec) / 1.5) if shuffles(spec) else spec.steps
