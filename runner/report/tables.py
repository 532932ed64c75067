"""A run as DataFrames, for `runner.load`, and as CSV."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from runner.judge.judge import Criteria
from runner.judge.verdict import CellVerdict, Finding, Ratio, SeriesResult, Verdict
from runner.protocol.files import atomic_replace
from runner.report import files
from runner.store import frames
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


class Run:
    """A run folder, judged as it is now. Reading it writes nothing."""

    def __init__(self, path: str | Path, judge: Callable[[Manifest, Evidence, Criteria], Verdict]) -> None:
        folder = RunFolder(Path(path))
        self.path = folder.path
        self.manifest = folder.manifest()
        self._evidence = Collector(folder).evidence()
        self.verdict: Verdict = judge(self.manifest, self._evidence, files.stored_criteria(folder))

    @property
    def qualified(self) -> bool | None:
        """True or False, or None if the run is undecided."""
        return self.verdict.qualified

    @functools.cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell and candidate: its axes, its outcome, and each stack's losses and costs."""
        return pd.DataFrame([_cell_row(cell) for cell in self.verdict.cells])

    @functools.cached_property
    def findings(self) -> pd.DataFrame:
        """A row for each finding."""
        rows = [(cell, _finding_row(finding)) for cell in self.verdict.cells for finding in cell.findings]
        return _frame(rows, [name for name in Finding.model_fields if name != "explanations"])

    @functools.cached_property
    def ratios(self) -> pd.DataFrame:
        """A row for each ratio of a candidate's cost to the baseline's, with its interval."""
        rows = [(cell, ratio.model_dump()) for cell in self.verdict.cells for ratio in cell.ratios]
        return _frame(rows, list(Ratio.model_fields))

    @functools.cached_property
    def series(self) -> pd.DataFrame:
        """A row for each series of a command or a log that was judged."""
        rows = [(cell, series.model_dump()) for cell in self.verdict.cells for series in cell.series]
        return _frame(rows, list(SeriesResult.model_fields))

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each measured value, as in metrics.parquet."""
        return frames.metrics(self._evidence)


def write_csv(run: Run) -> list[Path]:
    """Writes the run's tables into its folder as CSV, and returns their paths."""
    paths = []
    for name in ("cells", "findings", "ratios", "series", "metrics"):
        table: pd.DataFrame = getattr(run, name)
        text_columns = table.select_dtypes(exclude=["number", "bool"])
        escaped = table.assign(**{str(column): table[column].map(_escape_formula) for column in text_columns})
        # Every value in metrics was measured, so there NaN is a result and not a blank.
        missing = "NaN" if name == "metrics" else ""
        path = run.path / f"{name}.csv"
        with atomic_replace(path) as partial:
            # Spreadsheets recognise UTF-8 by its byte-order mark.
            escaped.to_csv(partial, index=False, encoding="utf-8-sig", errors="replace", na_rep=missing)
        paths.append(path)
    return paths


def _escape_formula(value: Any) -> Any:
    """Quotes text that begins like a formula, which a spreadsheet would run. A list is joined into text first."""
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    if isinstance(value, str) and _FORMULA_START.match(value):
        return f"'{value}"
    return value


def _finding_row(finding: Finding) -> dict[str, Any]:
    location = finding.location.summary if finding.location else None
    cause = finding.cause.summary if finding.cause else None
    return finding.model_dump() | {"location": location, "cause": cause}


def _cell_row(cell: CellVerdict) -> dict[str, Any]:
    row: dict[str, Any] = {"cell": cell.id, "candidate": cell.candidate, "outcome": cell.outcome, "reason": cell.reason}
    row |= cell.axes
    for side, result in cell.stacks.items():
        fields = _flat_fields(result.model_dump()) | _flat_fields(result.costs.model_dump())
        row |= {f"{side}_{name}": value for name, value in fields.items()}
    return row


def _flat_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the nested fields, except for the step time's statistics, which get a column each."""
    step_times = {f"step_time_{name}": value for name, value in fields.get("step_time", {}).items()}
    return {name: value for name, value in fields.items() if not isinstance(value, dict)} | step_times


def _frame(rows: list[tuple[CellVerdict, dict[str, Any]]], names: list[str]) -> pd.DataFrame:
    values = [(cell.id, cell.candidate, *(fields[name] for name in names)) for cell, fields in rows]
    return pd.DataFrame(values, columns=["cell", "candidate", *names])
