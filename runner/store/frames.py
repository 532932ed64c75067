"""A run's measurements as one long pandas table."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from runner.protocol.version import FORMAT
from runner.store.attempt import Attempt, Evidence, Trace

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
    repetitive = [name for name in COLUMNS if name not in ("step", "value")]
    with pyarrow.parquet.ParquetWriter(path, _SCHEMA, use_dictionary=repetitive, write_statistics=False) as file:
        for start in range(0, len(tasks), _TASKS_AT_ONCE):
            if part := _table(Evidence(dict(tasks[start : start + _TASKS_AT_ONCE]))):
                file.write_table(part)


def metrics(evidence: Evidence) -> pd.DataFrame:
    """One row for each value. For a tensor the value is its norm."""
    table = _table(evidence)
    return table.to_pandas() if table else pd.DataFrame(columns=COLUMNS)


def _table(evidence: Evidence) -> pyarrow.Table | None:
    blocks = [
        (attempt, measure, trace)
        for attempts in evidence.attempts.values()
        for attempt in attempts
        for measure, trace in _traces_of(attempt).items()
    ]
    if not blocks:
        return None
    attempts, measures, traces = zip(*blocks, strict=True)
    lengths = [trace.sizes.size for trace in traces]
    columns = {
        "stack": _repeated([attempt.stack for attempt in attempts], lengths),
        "task": _repeated([attempt.task for attempt in attempts], lengths),
        "attempt": _in_runs(np.array([attempt.number for attempt in attempts]), lengths),
        "status": _repeated([attempt.status for attempt in attempts], lengths),
        "measure": _repeated(measures, lengths),
        "step": np.concatenate([_step_of_each_value(trace) for trace in traces]),
        "tensor": _tensor_of_each_value(traces),
        "value": np.concatenate([trace.sizes.ravel() for trace in traces]),
    }
    return pyarrow.table(columns, _SCHEMA)


def _traces_of(attempt: Attempt) -> dict[str, Trace]:
    """A command has those of its log, and those of its probes."""
    of_probes = attempt.probed.traces if attempt.probed else {}
    return attempt.traces | {f"probed_{measure}": trace for measure, trace in of_probes.items()}


def _in_runs(values: np.ndarray, lengths: list[int]) -> np.ndarray:
    """As `np.repeat`, which is several times slower for long runs."""
    repeated = np.empty(sum(lengths), values.dtype)
    for value, length, end in zip(values.tolist(), lengths, itertools.accumulate(lengths), strict=True):
        repeated[end - length : end] = value
    return repeated


def _repeated(texts: Sequence[str], lengths: list[int]) -> pyarrow.DictionaryArray:
    names, codes = np.unique(texts, return_inverse=True)
    return pyarrow.DictionaryArray.from_arrays(_in_runs(codes.astype(np.int32), lengths), names.tolist())


def _step_of_each_value(trace: Trace) -> np.ndarray:
    return np.broadcast_to(trace.step_array[:, np.newaxis], trace.sizes.shape).ravel()


def _tensor_of_each_value(traces: Sequence[Trace]) -> pyarrow.DictionaryArray:
    names = sorted({name for trace in traces for name in trace.tensors})
    code_of = {name: code for code, name in enumerate(names)}
    codes = []
    for trace in traces:
        of_one_step = np.array([code_of[name] for name in trace.tensors], np.int32)
        codes.append(np.broadcast_to(of_one_step, trace.sizes.shape).ravel())
    return pyarrow.DictionaryArray.from_arrays(np.concatenate(codes), names)
