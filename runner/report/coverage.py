"""What a covering sweep planned to cover, and how much of that its cells really tested."""

from __future__ import annotations

import itertools

from runner.formatting import count
from runner.judge.verdict import CellVerdict
from runner.report import wording
from runner.store.manifest import Manifest

_NAMED = 3


def sentences(manifest: Manifest, cells: list[CellVerdict]) -> list[str]:
    if manifest.plan.coverage is None:
        return []
    varied = wording.varied(cells)

    def pairs(some: list[CellVerdict]) -> set[str]:
        return {
            f"{one}={cell.axes[one]} with {other}={cell.axes[other]}"
            for cell in some
            for one, other in itertools.combinations(varied, 2)
        }

    untested = sorted(pairs(cells) - pairs([cell for cell in cells if ran_through(cell)]))
    if not untested:
        return [manifest.plan.coverage]
    named = "; ".join(untested[:_NAMED]) + ("; and others" if len(untested) > _NAMED else "")
    return [
        manifest.plan.coverage,
        f"Only in cells that did not run through: {count(len(untested), 'pair')} ({named}).",
    ]


def ran_through(cell: CellVerdict) -> bool:
    return cell.outcome != "incomplete" and list(cell.stacks.values())[-1].status == "ok"
