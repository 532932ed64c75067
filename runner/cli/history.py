"""The `history` verb."""

from __future__ import annotations

import argparse
import fnmatch
import math
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter
from rich.table import Table
from rich.text import Text

from runner.cli.console import say, show
from runner.errors import UsageError
from runner.formatting import count
from runner.report import history, wording
from runner.report.history import HistoryEntry
from runner.report.tables import Run
from runner.scheduler.run_verdict import current_verdict
from runner.store.folder import RunFolder


def main(options: argparse.Namespace) -> int:
    runs = [(str(path), run.manifest, run.verdict) for path, run in _runs(options.folders)]
    followed = {
        cell: points for cell, points in history.follow(runs).items() if fnmatch.fnmatchcase(cell, options.cells)
    }
    if not followed:
        raise UsageError(f"These folders hold no run with a cell that matches '{options.cells}'. Check both.")
    if options.json:
        print(TypeAdapter(dict[str, list[HistoryEntry]]).dump_json(followed, indent=1).decode())
        return 0
    changed = [cell for cell, points in followed.items() if any(point.changes for point in points)]
    for cell in sorted(followed, key=lambda cell: cell in changed):  # what changed comes last, where the eye is
        show(Text(cell, "bold"))
        show(_table(followed[cell]))
        show("")
    show(f"{len(changed)} of {count(len(followed), 'cell')} changed, over {count(len(runs), 'run')}.")
    show(
        "Tokens/s are as each run measured them. A change of speed is marked only where the stacks were timed in turn."
    )
    return 0


def _runs(folders: list[Path]) -> Iterator[tuple[Path, Run]]:
    """A folder that holds no run stands for those inside it."""
    for folder in folders:
        inside = [] if RunFolder(folder).holds_a_run() else sorted(path.parent for path in folder.glob("*/run.json"))
        if not inside:
            yield folder, Run(folder, current_verdict)
        for path in inside:
            try:
                yield path, Run(path, current_verdict)
            except UsageError as error:
                say(f"warning: left out. {error}")


def _table(points: list[HistoryEntry]) -> Table:
    table = Table("version", "outcome", "loss gap", "tokens/s", "change", box=None, pad_edge=False, header_style="dim")
    for point in points:
        gap = (
            "NaN"
            if point.loss_gap is not None and not math.isfinite(point.loss_gap)
            else wording.figure(point.loss_gap, ".0e")
        )
        outcome = (
            f"baseline, {'wrong' if point.wrong else 'right'}"
            if point.outcome == "baseline" and point.wrong is not None
            else point.outcome
        )
        change = Text(f"<- {'; '.join(point.changes)}" if point.changes else "", "bold")
        table.add_row(Text(point.version), outcome, gap, wording.figure(point.tokens_per_second, ",.0f"), change)
    return table
