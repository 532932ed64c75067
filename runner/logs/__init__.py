"""Reads a job's own log, in whatever form. The worker uses it after a command, and `compare` on its two files."""

from __future__ import annotations

import math
from collections.abc import Callable

from .curves import Log, LogError
from .lines import compiled

__all__ = ["Log", "LogError", "compiled", "record"]


def record(log: Log, write: Callable[..., None], precision: str) -> None:
    """As a rank's records. Where it may be fp16, a norm that overflowed beside a finite loss is a skipped step."""
    losses, norms = log.curves["loss"], log.curves.get("grad_norm", {})
    overflowed = {
        step for step, norm in norms.items() if not math.isfinite(norm) and math.isfinite(losses.get(step, 0))
    }
    if precision in ("fp32", "bf16") or max(norms, default=0) in overflowed:
        overflowed = set()
    notes = [*log.notes, *["Gradient norms that overflowed are taken for skipped fp16 steps."] * bool(overflowed)]
    write("facts", assumed=notes, resolution=log.resolution, steps_counted=log.counted)
    for step in sorted({step for curve in log.curves.values() for step in curve}):
        values = {name: curve[step] for name, curve in log.curves.items() if step in curve}
        write(
            "values",
            step=step,
            same={name: values[name] for name in values if name != "grad_norm" or step not in overflowed},
        )
