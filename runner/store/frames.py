"""A run's measurements as one long pandas table."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from runner.protocol.version import FORMAT
from runner.store.attempt import Evidence

COLUMNS = ["stack", "task", "attempt", "status", "measure", "step", "tensor", "value"]
_NUMBERS = {"attempt": pyarrow.int64(), "step": pyarrow.int64(), "value": pyarrow.float64()}
_SCHEMA = pyarrow.schema(
    {name: _NUMBERS.get(name, pyarrow.dictionary(pyarrow.int32(), pyarrow.string())) for name in COLUMNS},
    metadata={"format": str(FORMAT)},
)
_TASKS_AT_ONCE = 50


def write(evidence: Evidence, path: Path) -> None:
    """Writes `metrics` as Parquet, a few tasks at a time, since the whole table of a long run would take gigabytes."""
    tasks = list(evidence.attempts.items())
    with pyarrow.parquet.ParquetWriter(path, _SCHEMA) as file:
        for start in range(0, len(tasks), _TASKS_AT_ONCE):
            if len(part := metrics(Evidence(dict(tasks[start : start + _TASKS_AT_ONCE])))):
                file.write_table(pyarrow.Table.from_pandas(part, _SCHEMA, preserve_index=False))


def metrics(evidence: Evidence) -> pd.DataFrame:
    """One row for each value. For a tensor the value is its norm."""
    blocks = [
        (attempt, measure, trace)
        for attempts in evidence.attempts.values()
        for attempt in attempts
        for measure, trace in attempt.traces.items()
    ]
    if not blocks:
        return pd.DataFrame(columns=COLUMNS)
    owners = pd.DataFrame(
        [(attempt.stack, attempt.task, attempt.number, attempt.status, measure) for attempt, measure, _ in blocks],
        columns=COLUMNS[:5],
    ).astype(dict.fromkeys(("stack", "task", "status", "measure"), "category"))
    traces = [trace for _, _, trace in blocks]
    frame = owners.iloc[np.repeat(np.arange(len(traces)), [trace.sizes.size for trace in traces])]
    return frame.reset_index(drop=True).assign(
        step=np.concatenate([np.repeat(trace.steps, len(trace.tensors)) for trace in traces]),
        tensor=pd.Categorical([name for trace in traces for name in trace.tensors * len(trace.steps)]),
        value=np.concatenate([trace.sizes.ravel() for trace in traces]),
    )
