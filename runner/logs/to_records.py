"""Stores a log's curves as a rank's records, so that the judge reads them as it does any others."""

from __future__ import annotations

import math

from ..protocol.records import Recorder
from .curves import Log


def write(log: Log, recorder: Recorder, precision: str) -> None:
    """`precision` is the job's, or `unknown`."""
    skipped = _skipped_steps(log, precision)
    notes = list(log.notes)
    if skipped:
        notes.append("Gradient norms that overflowed are taken for skipped fp16 steps.")
    recorder.write("facts", assumed=notes, resolution=log.resolution, steps_counted=log.counted)
    for step in sorted(log.steps()):
        values = {name: curve[step] for name, curve in log.curves.items() if step in curve}
        if step in skipped:
            del values["grad_norm"]
        recorder.write("values", step=step, same=values)


def _skipped_steps(log: Log, precision: str) -> set[int]:
    """Where it may be fp16, those whose gradient norm overflowed beside a finite loss, unless it never recovered."""
    losses = log.curves["loss"]
    norms = log.curves.get("grad_norm", {})
    overflowed = {
        step for step, norm in norms.items() if not math.isfinite(norm) and math.isfinite(losses.get(step, 0))
    }
    if precision in ("fp32", "bf16") or max(norms, default=0) in overflowed:
        return set()
    return overflowed
