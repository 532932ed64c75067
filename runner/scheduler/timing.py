"""Which timed runs a run still needs. Each function is a pure function of what is stored."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import replace

from runner.judge import ratios, timed_runs
from runner.judge.timing import why_not_interleaved
from runner.judge.verdict import Verdict
from runner.plan.cells import Cell
from runner.scheduler import workloads
from runner.scheduler.pending import names_by_label, prepared_cells
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Attempt, Evidence
from runner.store.manifest import Manifest

_SHORTEST_TURN_S = 0.1
_MOST_STEPS_A_TURN = 5


def pending(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> list[TaskRequest]:
    """More pairs of timed runs, for each cell whose timing is undecided. A pair that lost a half is run again whole."""
    cells = {cell.id: cell for cell in manifest.plan.cells}
    names = names_by_label(manifest)
    candidates: dict[tuple[str, int], list[str]] = defaultdict(list)  # by cell and pair
    for judged in verdict.cells:
        if not judged.pairs_wanted:
            continue
        candidate = names[judged.candidate]
        numbers = set(range(1, judged.pairs_wanted + 1)) - set(
            timed_runs.pairs(manifest, evidence, candidate, judged.id)
        )
        if numbers and _needs_a_profile(manifest, evidence, cells[judged.id], candidate):
            numbers.add(timed_runs.PROFILED)
        for number in sorted(numbers):
            candidates[judged.id, number].append(candidate)
    requests = []
    for (cell_id, number), stacks in candidates.items():
        requests += _pair(manifest, evidence, cells[cell_id], number, stacks)
    return requests


def first(manifest: Manifest, evidence: Evidence, budget: int | None) -> list[TaskRequest]:
    """The timed runs that can be foreseen before anything is judged, as for `plan` and `--detach`."""
    count = ratios.next_test(0, budget) if len(manifest.stacks) > 1 else timed_runs.ALONE
    candidates = [stack.name for stack in manifest.candidates]
    requests = []
    for cell in filter(manifest.plan.is_timed, prepared_cells(manifest, evidence)):
        if _needs_a_profile(manifest, evidence, cell, candidates[0]):
            requests += _pair(manifest, evidence, cell, timed_runs.PROFILED, candidates)
        for number in range(1, count + 1):
            if not evidence.first_ended(manifest.baseline.name, timed_runs.task(cell.id, number)):
                requests += _pair(manifest, evidence, cell, number, candidates)
    return requests


def _needs_a_profile(manifest: Manifest, evidence: Evidence, cell: Cell, candidate: str) -> bool:
    """One that has failed is tried again only if interleaving may be why. No outcome depends on it."""
    if candidate == "baseline" or cell.scenario.timed_as == "network":
        return False
    if all(timed_runs.profiled(evidence, stack, cell.id) for stack in ("baseline", candidate)):
        return False
    ended = [run for run in evidence.of(candidate, timed_runs.task(cell.id, timed_runs.PROFILED)) if run.has_ended]
    if timed_runs.why_interleaving_failed(manifest, evidence, cell.id):
        return all(run.interleaved for run in ended)
    return not ended


def _pair(manifest: Manifest, evidence: Evidence, cell: Cell, number: int, candidates: list[str]) -> list[TaskRequest]:
    """The baseline's run with that number, and that of each candidate."""
    assert manifest.plan.timed is not None
    stacks = list(dict.fromkeys([manifest.baseline.name, *candidates]))
    interleaved = (
        manifest.plan.timed.interleave and len(stacks) > 1 and not why_not_interleaved(manifest, evidence, cell)
    )
    workload = workloads.of(manifest.plan)
    steps = steps_a_turn(evidence.first_ended(manifest.baseline.name, cell.id)) if interleaved else 0
    return [replace(workload.timed(stack, cell, number), steps_a_turn=steps) for stack in stacks]


def steps_a_turn(checked: Attempt | None) -> int:
    """By the cell's run with probes. A turn begins with cold caches, which a short step would feel."""
    step_times = list(checked.measured.series("step_time").values()) if checked else []
    step_s = statistics.median(step_times or [_SHORTEST_TURN_S])
    return min(_MOST_STEPS_A_TURN, math.ceil(_SHORTEST_TURN_S / step_s)) if step_s > 0 else 1
