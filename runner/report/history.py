"""Follows each cell through many runs, by version, and marks where it changed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from runner.formatting import listing
from runner.judge import cost_counts
from runner.judge.measures import OF_COSTS
from runner.judge.verdict import CellVerdict, Ratio, Verdict
from runner.store.manifest import Manifest, Stack

_GAP_FACTOR = 10


@dataclass(frozen=True)
class HistoryEntry:
    version: str
    run: str
    outcome: str  # `baseline` for a stack that was only compared with
    wrong: tuple[str, ...] | None  # the signals; None without evidence
    loss_gap: float | None
    tokens_per_second: float | None
    hardware: str
    ratio: Ratio | None  # of step times, against `against`
    against: str
    collectives: float | None
    changes: tuple[str, ...] = ()


def by_cell(runs: Sequence[tuple[str, Manifest, Verdict]]) -> dict[str, list[HistoryEntry]]:
    """By cell, a point for each version. Of several runs of one version, the latest with a verdict on it counts."""
    stacks = [stack for _, manifest, _ in runs for stack in manifest.stacks]
    varied = _what_varies(stacks)
    found: dict[str, dict[str, tuple[list[Version], HistoryEntry]]] = defaultdict(dict)
    for name, manifest, verdict in sorted(runs, key=lambda run: run[1].started):
        candidates = {stack.label: stack for stack in manifest.candidates}
        for cell in verdict.cells:
            for side in cell.stacks:
                stack = manifest.baseline if side == "baseline" else candidates[cell.candidate]
                point = _point(cell, side, _version(stack, varied), name, _version(manifest.baseline, varied))
                earlier = found[cell.id].get(point.version)
                if earlier is None or _worth(point) >= _worth(earlier[1]):
                    found[cell.id][point.version] = [_order(_value(stack, key)) for key in varied], point
    return {
        cell: list(_with_changes([point for _, point in sorted(points.values(), key=lambda one: one[0])]))
        for cell, points in found.items()
    }


def _point(cell: CellVerdict, side: str, version: str, run: str, against: str) -> HistoryEntry:
    result, judged = cell.stacks[side], side == list(cell.stacks)[-1]
    # A cost is found only against one baseline, and says nothing of a version alone.
    own = [one.signal for one in cell.findings if one.stack == side and one.signal not in OF_COSTS]
    known = bool(own) or (result.status == "ok" and (result.loss_gap is not None or cell.outcome != "incomplete"))
    return HistoryEntry(
        version=version,
        run=run,
        outcome=cell.outcome if judged else "baseline",
        wrong=tuple(dict.fromkeys(own)) if known else None,
        loss_gap=result.loss_gap,
        tokens_per_second=result.tokens_per_second,
        hardware=listing(result.costs.hardware),
        ratio=next((one for one in cell.ratios if judged and one.signal == "step_time"), None),
        against=against,
        collectives=result.costs.collectives,
    )


def _worth(point: HistoryEntry) -> tuple[bool, bool]:
    return point.wrong is not None, point.outcome != "baseline"


def _with_changes(points: list[HistoryEntry]) -> Iterator[HistoryEntry]:
    before = None
    for point in points:
        yield replace(point, changes=tuple(_changes(before, point))) if before and point.wrong is not None else point
        before = point if point.wrong is not None else before


def _changes(before: HistoryEntry, point: HistoryEntry) -> Iterator[str]:
    if not before.wrong and point.wrong:
        yield f"goes wrong in {point.wrong[0]}"
    elif before.wrong and not point.wrong:
        yield "is right again"
    elif before.wrong and point.wrong:
        gaps = sorted(math.inf if math.isnan(one.loss_gap or 0) else one.loss_gap or 0 for one in (before, point))
        if before.wrong[0] != point.wrong[0] or gaps[1] > _GAP_FACTOR * gaps[0]:
            yield f"goes wrong in another way, in {point.wrong[0]}"
    if before.collectives and point.collectives:
        fewer, more = sorted((before.collectives, point.collectives))
        if cost_counts.is_more_calls(more, fewer):
            yield f"collectives a step go from {before.collectives:,.0f} to {point.collectives:,.0f}"
    if (ours := _relative(point, before)) and (theirs := _relative(before, point)):
        threshold = max(one.ratio.threshold for one in (before, point) if one.ratio)
        apart = ours[1] > theirs[2] or ours[2] < theirs[1]
        if apart and abs(math.log(ours[0] / theirs[0])) > math.log(1 + threshold):
            yield f"step time is {ours[0] / theirs[0]:.2f}x"
    if before.hardware and point.hardware and before.hardware != point.hardware:
        yield f"ran on other hardware ({point.hardware})"


def _relative(point: HistoryEntry, other: HistoryEntry) -> tuple[float, float, float] | None:
    """Its step time, with the interval, against a baseline that both were timed beside. No other times compare."""
    if other.ratio and other.against == point.version:
        return 1.0, 1.0, 1.0
    shared = point.against == other.version or (other.ratio and other.against == point.against)
    return (point.ratio.ratio, point.ratio.low, point.ratio.high) if point.ratio and shared else None


def _what_varies(stacks: list[Stack]) -> list[str]:
    """What was named, where that tells the stacks apart, and else their images."""
    keys = sorted({key for stack in stacks for key in (*stack.pinned, *(f"${name}" for name in stack.env))})
    keys += ["image"] * (len({stack.lock.image for stack in stacks}) > 1)
    varied = [key for key in keys if len({_value(stack, key) for stack in stacks}) > 1]
    return varied or [key for key in keys if key == "deepspeed"] or keys[:1]


def _value(stack: Stack, key: str) -> str:
    if key == "image":
        return (stack.lock.image or "").rpartition("sha256:")[2][:12]
    return stack.env.get(key[1:], "") if key.startswith("$") else stack.describe(key) or ""


def _version(stack: Stack, varied: list[str]) -> str:
    return ", ".join(f"{key} {_value(stack, key) or 'absent'}" for key in varied)


def _order(value: str) -> Version:
    """What is no version, such as a commit of one, keeps the order of its runs."""
    try:
        return Version(value.partition(" ")[0])
    except InvalidVersion:
        return Version("0")
