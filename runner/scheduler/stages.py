"""The stages of a run. It sets up, then trains, and then takes the stages here, which depend on the verdict so far."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from runner.errors import UsageError
from runner.judge.verdict import Verdict
from runner.scheduler import diagnosis, pending, timing
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest


@dataclass(frozen=True)
class Stage:
    """Further tasks that a verdict calls for."""

    title: str  # shown while its tasks run
    pending: Callable[[Manifest, Evidence, Verdict], list[TaskRequest]]  # pure; empty once the stage is done
    unfinished: str = ""  # ends the sentence that says what an interrupted run lacks
    renews_tries: bool = False  # it repeats a task on purpose, so each attempt that ends gives the task all its tries


# A stage runs only once those before it have nothing pending.
AFTER_TRAINING = (
    Stage(
        "Running again, to see what repeats",
        pending.reruns,
        "some cells must be run again, to see if they end in the same way.",
        renews_tries=True,
    ),
    Stage(
        "Rerunning failing cells in fresh processes",
        pending.confirmations,
        "failing cells have not yet been rerun in fresh processes.",
    ),
    Stage("Timing", timing.pending, "more timed runs are needed."),
)
# It follows those. No outcome depends on it, so a run is finished without it.
DIAGNOSIS = Stage("Finding where and why failing cells go wrong", diagnosis.pending)


def remaining(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> str | None:
    """What the run still lacks, as the end of a sentence. None if it is finished."""
    if manifest.compared:
        return None
    try:
        setup_kinds = {request.kind for request in pending.setup_tasks(manifest, evidence, Evidence({}))}
    except UsageError as error:
        return f"the run cannot go on as it is. {error}"
    tasks = pending.measurements(manifest, evidence)
    if "survey" in setup_kinds or (setup_kinds and tasks):  # a finished run may have had its inputs deleted
        return "the stacks' checks or the inputs are not done."
    if tasks:
        return f"{len(tasks)} of the run's tasks {'is' if len(tasks) == 1 else 'are'} not done."
    for stage in AFTER_TRAINING:
        if stage.pending(manifest, evidence, verdict):
            return stage.unfinished
    return None
