"""Follows each cell through many runs, by version, and marks where it changed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from runner.formatting import listing
from runner.judge import cost_counts
from runner.judge.measures import OF_COSTS
from runner.judge.verdict import CellVerdict, Ratio, Verdict
from runner.store.manifest import Manifest, Stack

_GAP_FACTOR = 10  # two loss gaps that differ by more than this come from different faults


@dataclass(frozen=True)
class HistoryEntry:
    """One cell's result on one version. Its fields are the keys of `history --json`.

    Attributes:
        version: What sets the stack apart, such as `deepspeed 0.18.3`.
        run: The folder of the run.
        outcome: The cell's outcome, or `baseline` for a stack that was only compared with.
        wrong: The signals that went wrong, or None without evidence.
        loss_gap: The largest relative gap to the reference's loss.
        tokens_per_second: The speed, as that run measured it.
        hardware: What it ran on.
        ratio: Its step time over that of the version `against`, if the two were timed together.
        against: The version of its run's baseline.
        collectives: The collectives in a step.
        changes: What differs from the previous version that has evidence.
    """

    version: str
    run: str
    outcome: str
    wrong: tuple[str, ...] | None
    loss_gap: float | None
    tokens_per_second: float | None
    hardware: str
    ratio: Ratio | None
    against: str
    collectives: float | None
    changes: tuple[str, ...] = ()


class _StepTime(NamedTuple):
    """A step time relative to a baseline's, with its confidence interval."""

    ratio: float
    low: float
    high: float


def by_cell(runs: Sequence[tuple[str, Manifest, Verdict]]) -> dict[str, list[HistoryEntry]]:
    """Lists each cell's results in the order of versions. A run is given as its folder, manifest and verdict.

    Of several runs of one version, the latest that judged it counts.
    """
    keys = _version_keys([stack for _, manifest, _ in runs for stack in manifest.stacks])
    entries: dict[str, dict[str, HistoryEntry]] = defaultdict(dict)  # by cell and version
    sort_keys: dict[str, list[Version]] = {}  # by version
    for folder, manifest, verdict in sorted(runs, key=lambda run: run[1].started):
        candidates = {stack.label: stack for stack in manifest.candidates}
        baseline_version = _version_name(manifest.baseline, keys)
        for cell in verdict.cells:
            for side in cell.stacks:
                stack = manifest.baseline if side == "baseline" else candidates[cell.candidate]
                version = _version_name(stack, keys)
                sort_keys[version] = [_as_version(_value(stack, key)) for key in keys]
                entry = _entry(cell, side, version, folder, baseline_version)
                earlier = entries[cell.id].get(version)
                if earlier is None or _priority(entry) >= _priority(earlier):
                    entries[cell.id][version] = entry
    return {
        cell_id: _with_changes(sorted(by_version.values(), key=lambda entry: sort_keys[entry.version]))
        for cell_id, by_version in entries.items()
    }


def _entry(cell: CellVerdict, side: str, version: str, run: str, against: str) -> HistoryEntry:
    result = cell.stacks[side]
    is_judged = side == list(cell.stacks)[-1]
    # A cost is found only against one baseline, and says nothing of a version alone.
    signals = [finding.signal for finding in cell.findings if finding.stack == side and finding.signal not in OF_COSTS]
    was_compared = result.status == "ok" and (result.loss_gap is not None or cell.outcome != "incomplete")
    step_time = next((ratio for ratio in cell.ratios if ratio.signal == "step_time"), None)
    return HistoryEntry(
        version=version,
        run=run,
        outcome=cell.outcome if is_judged else "baseline",
        wrong=tuple(dict.fromkeys(signals)) if signals or was_compared else None,
        loss_gap=result.loss_gap,
        tokens_per_second=result.tokens_per_second,
        hardware=listing(result.costs.hardware),
        ratio=step_time if is_judged else None,
        against=against,
        collectives=result.costs.collectives,
    )


def _priority(entry: HistoryEntry) -> tuple[bool, bool]:
    """An entry with evidence comes first, and then one that was judged and not only compared with."""
    return entry.wrong is not None, entry.outcome != "baseline"


def _with_changes(entries: list[HistoryEntry]) -> list[HistoryEntry]:
    marked = []
    previous = None  # the last entry that has evidence
    for entry in entries:
        if entry.wrong is None:
            marked.append(entry)
            continue
        changes = tuple(_changes(previous, entry)) if previous else ()
        marked.append(replace(entry, changes=changes))
        previous = entry
    return marked


def _changes(before: HistoryEntry, after: HistoryEntry) -> Iterator[str]:
    yield from _correctness_change(before, after)
    if before.collectives and after.collectives:
        fewer, more = sorted((before.collectives, after.collectives))
        if cost_counts.is_more_calls(more, fewer):
            yield f"collectives a step go from {before.collectives:,.0f} to {after.collectives:,.0f}"
    yield from _speed_change(before, after)
    if before.hardware and after.hardware and before.hardware != after.hardware:
        yield f"ran on other hardware ({after.hardware})"


def _correctness_change(before: HistoryEntry, after: HistoryEntry) -> Iterator[str]:
    if not before.wrong and after.wrong:
        yield f"goes wrong in {after.wrong[0]}"
    elif before.wrong and not after.wrong:
        yield "is right again"
    elif before.wrong and after.wrong:
        smaller, larger = sorted((_comparable_gap(before), _comparable_gap(after)))
        if before.wrong[0] != after.wrong[0] or larger > _GAP_FACTOR * smaller:
            yield f"goes wrong in another way, in {after.wrong[0]}"


def _comparable_gap(entry: HistoryEntry) -> float:
    if entry.loss_gap is None:
        return 0
    return math.inf if math.isnan(entry.loss_gap) else entry.loss_gap


def _speed_change(before: HistoryEntry, after: HistoryEntry) -> Iterator[str]:
    old = _comparable_step_time(before, after)
    new = _comparable_step_time(after, before)
    if old is None or new is None:
        return
    threshold = max(entry.ratio.threshold for entry in (before, after) if entry.ratio)
    intervals_are_apart = new.low > old.high or new.high < old.low
    if intervals_are_apart and abs(math.log(new.ratio / old.ratio)) > math.log(1 + threshold):
        yield f"step time is {new.ratio / old.ratio:.2f}x"


def _comparable_step_time(entry: HistoryEntry, other: HistoryEntry) -> _StepTime | None:
    """Returns the entry's step time relative to a baseline that both were timed with. No other times compare."""
    if other.ratio and other.against == entry.version:
        return _StepTime(1.0, 1.0, 1.0)
    timed_against_other = entry.against == other.version
    share_a_baseline = other.ratio is not None and other.against == entry.against
    if entry.ratio and (timed_against_other or share_a_baseline):
        return _StepTime(entry.ratio.ratio, entry.ratio.low, entry.ratio.high)
    return None


def _version_keys(stacks: list[Stack]) -> list[str]:
    """Chooses what names a version: the pinned packages, `$VARIABLES` and image that tell the stacks apart."""
    named: set[str] = set()
    for stack in stacks:
        named.update(stack.pinned)
        named.update(f"${name}" for name in stack.env)
    keys = sorted(named)
    if len({stack.lock.image for stack in stacks}) > 1:
        keys.append("image")
    varied = [key for key in keys if len({_value(stack, key) for stack in stacks}) > 1]
    if varied:
        return varied
    return ["deepspeed"] if "deepspeed" in keys else keys[:1]


def _value(stack: Stack, key: str) -> str:
    if key == "image":
        return (stack.lock.image or "").rpartition("sha256:")[2][:12]
    if key.startswith("$"):
        return stack.env.get(key.removeprefix("$"), "")
    return stack.describe(key) or ""


def _version_name(stack: Stack, keys: list[str]) -> str:
    return ", ".join(f"{key} {_value(stack, key) or 'absent'}" for key in keys)


def _as_version(value: str) -> Version:
    """Makes a sort key. Values that are not versions, and commits of one version, tie and keep the order of runs."""
    try:
        return Version(value.partition(" ")[0])
    except InvalidVersion:
        return Version("0")
