"""Qualifies one distributed-training stack against another."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner.report.tables import Run


def load(path: str | Path) -> Run:
    """A run folder, with `qualified` and the DataFrames `cells`, `findings`, `ratios` and `metrics`."""
    from runner.report.tables import Run  # so that the command line starts without pandas
    from runner.scheduler.run_verdict import current_verdict

    return Run(path, current_verdict)
