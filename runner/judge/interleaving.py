"""Whether the stacks can take a cell's steps in turn. Where they cannot, each takes a whole run before the next."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from runner.plan.cells import Cell
from runner.plan.sizes import GIB
from runner.store.attempt import Attempt, Evidence
from runner.store.manifest import Manifest

_NO_ROOM = re.compile(
    r"(out of|lack of host|can(no|')t allocate) memory|MemoryError|bad_alloc|ALLOC_FAILED|busy or unavailable",
    re.IGNORECASE,
)
# Of the busiest rank, in the median run. gloo's idle threads take 0.002 cores.
_MOST_BACKGROUND_WORK = {"cores_used_while_waiting": 0.05, "waits_with_a_thread_awake": 0.5}
_BYTES_A_PARAMETER = 20  # of a cell that has not run yet: its weights, gradients and Adam's state, not sharded
_RESERVED_A_BYTE = 1.25  # by torch's allocator
_DEVICE_BYTES_A_PROCESS = 2 * GIB  # CUDA's context, and NCCL's buffers
_HOST_BYTES_A_PROCESS = GIB // 2  # the libraries
_SHARE_OF_THE_HOST = 0.6  # where that runs out, the kernel may kill anyone's process


def fits_in_memory(manifest: Manifest, evidence: Evidence, cell: Cell) -> bool:
    """Whether the ranks of all the stacks can be up at once, by their peaks in the runs with probes."""
    machine = evidence.stack_facts("baseline")
    stacks = [stack.name for stack in manifest.stacks]
    if manifest.plan.on_gpus:
        peaks = [_peak(evidence, stack, cell, "peak_device_bytes") for stack in stacks]
        needed = sum(_RESERVED_A_BYTE * peak + _DEVICE_BYTES_A_PROCESS for peak in peaks)
        if needed > machine.get("memory_bytes", 0):
            return False
    ranks = cell.ranks if manifest.asked.get("launcher") == "local" else cell.procs_per_node
    peaks = [_peak(evidence, stack, cell, "peak_host_bytes", "peak_private_bytes") for stack in stacks]
    needed = ranks * sum(peak + _HOST_BYTES_A_PROCESS for peak in peaks)
    return bool(needed <= _SHARE_OF_THE_HOST * machine.get("host_memory_bytes", 0))


def may_have_caused_the_failure(run: Attempt) -> bool:
    """Whether a run may have failed only since another stack's was up. It then says nothing of its own stack.

    Two copies of a user's job may want the same port or file at any time. A built-in cell has all it needs once it has
    warmed up.
    """
    if not run.interleaved or run.status == "ok":
        return False
    if _NO_ROOM.search(run.summary):
        return True
    return run.status in ("crash", "hang", "worker_fault") and not run.facts.get("warmed_up")


def missed_a_turn(run: Attempt) -> bool:
    """Whether an interleaved run may have taken a timed step while another stack took one too."""
    return not run.rank_facts or any(facts.get("missed_a_turn", True) for facts in run.rank_facts)


def why_it_failed(by_stack: Sequence[list[Attempt]]) -> str | None:
    """From every stack's timed runs of one cell, words that follow "since". None if the turns were fair.

    What a job does while it waits is not in its own time, and slows the other stack. Both would hide a slowdown.
    """
    runs = [run for of_stack in by_stack for run in of_stack if run.interleaved]
    if failed := next(filter(may_have_caused_the_failure, runs), None):
        return f"{failed.folder} failed while both were up ({failed.summary.rstrip('.')})"
    cut_short = {(run.job, run.task) for run in runs if run.status != "ok"}
    if any(missed_a_turn(run) for run in runs if (run.job, run.task) not in cut_short):
        return "their ranks could not reach each other"
    if any(facts.get("had_worker_processes") for run in runs for facts in run.rank_facts):
        return "the job's worker processes would load data while it waits for its turn"
    for of_stack in by_stack:
        if _works_while_it_waits([run for run in of_stack if run.interleaved and run.rank_facts]):
            return f"threads of the {of_stack[0].stack} stack go on working while it waits for its turn"
    return None


def _works_while_it_waits(runs: list[Attempt]) -> bool:
    for name, most in _MOST_BACKGROUND_WORK.items():
        of_each_run = [max(facts.get(name, 0) for facts in run.rank_facts) for run in runs]
        if of_each_run and statistics.median(of_each_run) > most:
            return True
    return False


def _peak(evidence: Evidence, stack: str, cell: Cell, *measures: str) -> float:
    """The bytes of one rank. Infinite for a user's job that has not shown how much it needs."""
    runs = [attempt.measured for attempt in evidence.of(stack, cell.id)]
    if peaks := [peak for run in runs for measure in measures for peak in run.series(measure).values()]:
        return max(peaks)
    parameters = evidence.model_facts(cell.model, cell.task).get("parameters")
    return _BYTES_A_PARAMETER * parameters if parameters and cell.axes["scenario"] != "command" else float("inf")
