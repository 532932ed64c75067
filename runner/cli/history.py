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
    """Prints each cell's results across the versions in many runs. Returns the exit status."""
    runs = [(str(path), run.manifest, run.verdict) for path, run in _load_runs(options.folders)]
    by_cell = {
        cell: entries for cell, entries in history.by_cell(runs).items() if fnmatch.fnmatchcase(cell, options.cells)
    }
    if not by_cell:
        raise UsageError(f"These folders hold no run with a cell that matches '{options.cells}'. Check both.")
    if options.json:
        print(TypeAdapter(dict[str, list[HistoryEntry]]).dump_json(by_cell, indent=1).decode())
        return 0
    changed = [cell for cell, entries in by_cell.items() if any(entry.changes for entry in entries)]
    unchanged = [cell for cell in by_cell if cell not in changed]
    for cell in unchanged + changed:  # the last ones stay on the screen
        show(Text(cell, "bold"))
        show(_table(by_cell[cell]))
        show("")
    show(f"{len(changed)} of {count(len(by_cell), 'cell')} changed, over {count(len(runs), 'run')}.")
    show(
        "Tokens/s are as each run measured them. A change of speed is marked only where the stacks were timed in turn."
    )
    return 0


def _load_runs(folders: list[Path]) -> Iterator[tuple[Path, Run]]:
    """Loads each run. For a folder that is not a run, it loads the runs directly inside it."""
    for folder in folders:
        inner_runs = (
            [] if RunFolder(folder).holds_a_run() else sorted(path.parent for path in folder.glob("*/run.json"))
        )
        if not inner_runs:
            yield folder, Run(folder, current_verdict)
        for path in inner_runs:
            try:
                yield path, Run(path, current_verdict)
            except UsageError as error:
                say(f"warning: left out. {error}")


def _table(entries: list[HistoryEntry]) -> Table:
    table = Table("version", "outcome", "loss gap", "tokens/s", "change", box=None, pad_edge=False, header_style="dim")
    for entry in entries:
        speed = wording.figure(entry.tokens_per_second, ",.0f")
        change = f"<- {'; '.join(entry.changes)}" if entry.changes else ""
        table.add_row(Text(entry.version), _outcome(entry), _loss_gap(entry), speed, Text(change, "bold"))
    return table


def _outcome(entry: HistoryEntry) -> str:
    if entry.outcome != "baseline" or entry.wrong is None:
        return entry.outcome
    return "baseline, wrong" if entry.wrong else "baseline, right"


def _loss_gap(entry: HistoryEntry) -> str:
    if entry.loss_gap is not None and not math.isfinite(entry.loss_gap):
        return "NaN"
    return wording.figure(entry.loss_gap, ".0e")
