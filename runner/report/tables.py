"""A run as DataFrames, for `runner.load`, and as CSV."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from runner.judge.judge import Criteria
from runner.judge.verdict import Finding, Ratio, Verdict
from runner.protocol.files import atomic_replace
from runner.report import files
from runner.store import frames
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest

_A_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Run:
    """A run folder, judged as it is now. Reading it writes nothing."""

    def __init__(self, path: str | Path, judge: Callable[[Manifest, Evidence, Criteria], Verdict]) -> None:
        folder = RunFolder(Path(path))
        self.path, self.manifest = folder.path, folder.manifest()
        self._evidence = Collector(folder).evidence()
        self.verdict: Verdict = judge(self.manifest, self._evidence, files.stored_criteria(folder))

    @property
    def qualified(self) -> bool | None:
        return self.verdict.qualified

    @functools.cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell and candidate: its axes, its outcome, and each stack's losses and costs."""
        return pd.DataFrame(
            {"cell": cell.id, "candidate": cell.candidate, "outcome": cell.outcome, "reason": cell.reason}
            | cell.axes
            | {
                f"{side}_{name}": value
                for side, result in cell.stacks.items()
                for name, value in (_plain(result.model_dump()) | _plain(result.costs.model_dump())).items()
            }
            for cell in self.verdict.cells
        )

    @functools.cached_property
    def findings(self) -> pd.DataFrame:
        rows = [(cell.id, cell.candidate, one.model_dump()) for cell in self.verdict.cells for one in cell.findings]
        return _frame(rows, [name for name in Finding.model_fields if name != "explanations"])

    @functools.cached_property
    def ratios(self) -> pd.DataFrame:
        rows = [(cell.id, cell.candidate, one.model_dump()) for cell in self.verdict.cells for one in cell.ratios]
        return _frame(rows, list(Ratio.model_fields))

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """As in metrics.parquet."""
        return frames.metrics(self._evidence)


def write_csv(run: Run) -> list[Path]:
    """With a byte-order mark, by which spreadsheets know UTF-8."""
    paths = {name: run.path / f"{name}.csv" for name in ("cells", "findings", "ratios", "metrics")}
    for name, path in paths.items():
        table: pd.DataFrame = getattr(run, name)
        texts = {str(column): table[column].map(_inert) for column in table.select_dtypes(exclude=["number", "bool"])}
        # Every value in metrics was measured, so one that is no number is not a blank.
        missing = "NaN" * (name == "metrics")
        with atomic_replace(path) as partial:
            table.assign(**texts).to_csv(partial, index=False, encoding="utf-8-sig", errors="replace", na_rep=missing)
    return list(paths.values())


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    value = "; ".join(map(str, value)) if isinstance(value, list) else value
    return f"'{value}" if isinstance(value, str) and _A_FORMULA.match(value) else value


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    spread = {f"step_time_{name}": value for name, value in fields.get("step_time", {}).items()}
    return {name: value for name, value in fields.items() if not isinstance(value, dict)} | spread


def _frame(rows: list[tuple[str, str, dict[str, Any]]], names: list[str]) -> pd.DataFrame:
    values = [(cell, candidate, *(fields[name] for name in names)) for cell, candidate, fields in rows]
    return pd.DataFrame(values, columns=["cell", "candidate", *names])
