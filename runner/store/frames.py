"""A run's measurements as one long pandas table."""

from __future__ import annotations

import numpy as np
import pandas as pd

from runner.store.attempt import Evidence

COLUMNS = ["stack", "task", "attempt", "status", "measure", "step", "tensor", "value"]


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
        tensor=pd.Categorical([name for trace in traces for _ in trace.steps for name in trace.tensors]),
        value=np.concatenate([trace.sizes.ravel() for trace in traces]),
    )
