"""What a covering sweep planned to cover, and how much of that its cells really tested."""

from __future__ import annotations

import itertools

from runner.formatting import count
from runner.judge.verdict import CellVerdict
from runner.plan.axes import value_of
from runner.report import wording
from runner.store.manifest import Manifest

_MAX_PAIRS_NAMED = 3


def sentences(manifest: Manifest, cells: list[CellVerdict]) -> list[str]:
    """Says what a covering sweep planned to cover, and then what it missed. Other sweeps get no sentence."""
    if manifest.plan.coverage is None:
        return []
    return [manifest.plan.coverage, *missed_pairs(manifest, cells)]


def missed_pairs(manifest: Manifest, cells: list[CellVerdict]) -> list[str]:
    """Names, in one sentence, the pairs of a covering sweep that no completed cell has. Empty if there are none."""
    if manifest.plan.coverage is None:
        return []
    optional_ids = {cell.id for cell in manifest.plan.cells if cell.optional}
    cells = [cell for cell in cells if cell.id not in optional_ids]
    varied = wording.varied_axes(cells)
    completed = [cell for cell in cells if ran_to_the_end(cell)]
    missed = sorted(_pairs(cells, varied) - _pairs(completed, varied))
    if not missed:
        return []
    examples = "; ".join(missed[:_MAX_PAIRS_NAMED])
    if len(missed) > _MAX_PAIRS_NAMED:
        examples += "; and others"
    return [f"Only in cells that did not run through: {count(len(missed), 'pair')} ({examples})."]


def ran_to_the_end(cell: CellVerdict) -> bool:
    """Tells whether the judged stack, which is the last, completed the cell."""
    return cell.outcome != "incomplete" and list(cell.stacks.values())[-1].status == "ok"


def _pairs(cells: list[CellVerdict], axes: list[str]) -> set[str]:
    pairs = set()
    for cell in cells:
        for first, second in itertools.combinations(axes, 2):
            pairs.add(f"{first}={value_of(cell.axes, first)} with {second}={value_of(cell.axes, second)}")
    return pairs
