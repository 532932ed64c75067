"""Runs `compare` on two tables of curves, without writing its reports."""

from __future__ import annotations

import tempfile
from pathlib import Path

import pandas as pd

from runner.compare import log_files
from runner.judge.judge import Criteria, judge
from runner.store.collect import Collector
from runner.store.folder import RunFolder


def outcome_of(baseline: pd.DataFrame, candidate: pd.DataFrame) -> tuple[str, str]:
    """The outcome and its first sentence. Each table has a column for each series, and its steps as the index."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{folder}/{side}.csv" for side in ("baseline", "candidate")]
        for name, log in zip(names, (baseline, candidate), strict=True):
            log.to_csv(name, index_label="step")
        run = RunFolder(Path(folder, "run"))
        manifest = log_files.store(run, names, log_files.LogSettings())
        (cell,) = judge(manifest, Collector(run).evidence(), Criteria(), ()).cells
    return cell.outcome, cell.lead.summary if cell.lead else cell.reason
