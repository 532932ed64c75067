"""Finds a cell's timed runs, and pairs the two stacks'."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from runner.judge import interleaving
from runner.store.attempt import Attempt, Evidence
from runner.store.manifest import Manifest

ALONE = 3  # runs of a stack that is compared with none
PROFILED = 0  # in place of a pair's number, for the run that is profiled


def task(cell_id: str, number: int) -> str:
    """The name of the task of a cell's timed run."""
    return f"timed.{cell_id}.{'profiled' if number == PROFILED else number}"


def is_timed_run(attempt_folder: str) -> bool:
    """Whether that attempt is a timed run."""
    return "/timed." in attempt_folder


def all_attempts(evidence: Evidence, stack: str, cell_id: str) -> list[Attempt]:
    """The attempts at a cell's timed runs on one stack, without any that may have failed for want of room."""
    attempts = _every_attempt(evidence, stack, cell_id)
    return [attempt for attempt in attempts if not interleaving.may_have_caused_the_failure(attempt)]


def profiled(evidence: Evidence, stack: str, cell_id: str) -> Attempt | None:
    """The cell's profiled run on that stack, if one got to the end."""
    attempts = _attempts(evidence, stack, cell_id, PROFILED)
    return next((run for run in reversed(attempts) if run.status == "ok" and "operators" in run.profile), None)


def why_interleaving_failed(manifest: Manifest, evidence: Evidence, cell_id: str) -> str | None:
    """What the interleaved runs of a cell have shown against interleaving. All stacks are up, so all count."""
    return interleaving.why_it_failed([_every_attempt(evidence, stack.name, cell_id) for stack in manifest.stacks])


def pairs(manifest: Manifest, evidence: Evidence, stack: str, cell_id: str) -> dict[int, tuple[Attempt, Attempt]]:
    """By number, the baseline's run and this stack's. Runs of different jobs, or on other machines, make no pair."""
    interleaving_failed = why_interleaving_failed(manifest, evidence, cell_id)

    def counts(run: Attempt) -> bool:
        is_unfair = run.interleaved and (interleaving_failed or interleaving.missed_a_turn(run))
        return run.status == "ok" and not is_unfair

    by_number = {}
    for number in _numbers(evidence, cell_id):
        runs = [filter(counts, _attempts(evidence, name, cell_id, number)) for name in ("baseline", stack)]
        for of_baseline, of_stack in itertools.product(*runs):
            if _place(of_baseline) == _place(of_stack):
                by_number[number] = of_baseline, of_stack
                break
    return by_number


def _every_attempt(evidence: Evidence, stack: str, cell_id: str) -> list[Attempt]:
    return [
        attempt for number in _numbers(evidence, cell_id) for attempt in _attempts(evidence, stack, cell_id, number)
    ]


def _attempts(evidence: Evidence, stack: str, cell_id: str, number: int) -> list[Attempt]:
    """A command's times are among what its probes recorded, if they got to the end."""
    attempts = evidence.of(stack, task(cell_id, number))
    return [attempt.measured if attempt.measured.status == "ok" else attempt for attempt in attempts]


def _place(attempt: Attempt) -> object:
    return attempt.job, attempt.cold, [(facts["machine"], facts["hardware"]) for facts in attempt.rank_facts]


def _numbers(evidence: Evidence, cell_id: str) -> Iterator[int]:
    """The baseline takes part in every one."""
    return itertools.takewhile(lambda number: evidence.of("baseline", task(cell_id, number)), itertools.count(1))
