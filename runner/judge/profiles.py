"""Says what got slower: the phase by the timed runs, and functions and kernels by the profiled runs."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from runner.formatting import duration
from runner.judge.verdict import Growth, GrowthKind
from runner.store.attempt import Attempt, ProfileEntry

_Entries = dict[str, ProfileEntry]
_PHASES = {
    "input_time": "work between steps, such as loading data",
    "forward_time": "forward pass",
    "backward_time": "backward pass",
    "optimizer_time": "optimizer's step",
}
_KINDS: dict[str, GrowthKind] = {
    "functions": "function",
    "kernels": "kernel",
    "operators": "operator",
}
_COLLECTIVE = re.compile(r"torch/distributed/|deepspeed/comm/|c10d::|gloo:|nccl")
_MOST_OF_A_KIND = 5
_LEAST_SHARE = 0.05  # of the slowdown. Less is noise, or not worth a look


def calls(run: Attempt | None, kind: str) -> float | None:
    """The calls of all `functions` or `operators` in a step."""
    entries = run.profile.get(kind) if run else None
    return sum(entry.calls for entry in entries.values()) if entries else None


def growth(baseline: Attempt, candidate: Attempt, added_seconds: float) -> list[Growth]:
    """Of each kind, those that grew most. `added_seconds` is by how much a step is slower."""
    least = _LEAST_SHARE * added_seconds
    found = []
    for stored_as, kind in _KINDS.items():
        before, after = (run.profile.get(stored_as, {}) for run in (baseline, candidate))
        compared = [_compare(kind, name, before.get(name, ProfileEntry()), after[name]) for name in after]
        grown = [item for item in compared if item.added_seconds > least]
        if kind == "function":
            grown = [item for item in grown if item.calls_before or _growth_of_its_file(item, before, after) > least]
        found += sorted(grown, key=lambda item: (_may_only_wait(item), -item.added_seconds))[:_MOST_OF_A_KIND]
    return found


def _compare(kind: GrowthKind, name: str, before: ProfileEntry, after: ProfileEntry) -> Growth:
    return Growth(
        kind=kind,
        name=name,
        caller=after.caller,
        calls_before=before.calls,
        calls_after=after.calls,
        seconds_before=before.seconds,
        seconds_after=after.seconds,
    )


def _growth_of_its_file(function: Growth, before: _Entries, after: _Entries) -> float:
    """A new function may only have taken over the work of another, and its file then takes no longer."""
    file = function.name.rpartition(":")[0]

    def seconds(entries: _Entries) -> float:
        return sum(entry.seconds for name, entry in entries.items() if name.startswith(f"{file}:"))

    return seconds(after) - seconds(before)


def _may_only_wait(item: Growth) -> bool:
    """A collective takes longer whenever another rank is slow, whatever the cause of that."""
    return bool(_COLLECTIVE.match(item.name)) and item.calls_after <= item.calls_before


def describe(pairs: Sequence[tuple[Attempt, Attempt]], grown: Sequence[Growth]) -> str:
    """A sentence on the phase that grew most, and one each on the function and the kernel."""
    sentences = _describe_phase(pairs)
    for kind in ("function", "kernel"):
        if first := next((item for item in grown if item.kind == kind), None):
            caller = f", called by {first.caller}" if first.caller else ""
            sentences.append(
                f"The {kind} that grew most is {first.name}{caller}: by {duration(first.added_seconds)} a step under "
                f"the profiler, in {first.calls_after:,.0f} calls where the baseline makes {first.calls_before:,.0f}."
            )
    return " ".join(sentences)


def _describe_phase(pairs: Sequence[tuple[Attempt, Attempt]]) -> list[str]:
    """It goes by the mean of each run's steps, so that a stall at some of them counts."""
    added = {}
    for measure, phase in _PHASES.items():
        times = [[list(run.series(measure).values()) for run in pair] for pair in pairs]
        changes = [statistics.fmean(after) - statistics.fmean(before) for before, after in times if before and after]
        if changes:
            added[phase] = statistics.median(changes)
    if max(added.values(), default=0) <= 0:
        return []
    phase = max(added, key=lambda phase: added[phase])
    return [f"The slowdown is largest in the {phase}, which takes {duration(added[phase])} more a step."]
