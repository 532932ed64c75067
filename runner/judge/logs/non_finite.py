"""Findings for NaN and infinity in a log. They need no band, and count beyond the other run's last step too."""

from __future__ import annotations

import numpy as np

from runner.judge import measures
from runner.judge.findings import Subject
from runner.judge.logs.difference import Steps
from runner.judge.verdict import Finding
from runner.store.attempt import Attempt

OVERFLOWS = "Gradient norms that overflowed are taken for skipped fp16 steps."
BORDERLINE_SKIPS = 2  # one more halving of the loss scale, with DeepSpeed's hysteresis


def steps_of(attempt: Attempt | None, name: str) -> Steps:
    """Those at which the measure is not finite."""
    if attempt is None or name not in attempt.traces:
        return np.array([], dtype=np.int64)
    trace = attempt.traces[name]
    return trace.step_array[~np.isfinite(trace.sizes[:, 0])]


def is_sound(attempt: Attempt) -> bool:
    """Whether a log can serve as a reference: its loss is finite, and its gradient norm is by the end."""
    norms = attempt.traces.get("grad_norm")
    norm_recovers = norms is None or np.isfinite(norms.sizes[-BORDERLINE_SKIPS - 1 :]).any()
    return "loss" in attempt.traces and not len(steps_of(attempt, "loss")) and bool(norm_recovers)


def findings(subject: Subject, reference: Attempt | None) -> list[Finding]:
    """Where the reference diverges too, nothing can be told from that."""
    attempt = subject.attempt
    if reference is not None and "loss" in reference.traces and not is_sound(reference):
        return []
    found = []
    for name in attempt.traces:
        steps = steps_of(attempt, name)
        measure = measures.find(name)
        if not len(steps) or measure is None:
            continue
        if name == "grad_norm" and _are_skipped_steps(attempt, reference):
            continue
        steps = np.setdiff1d(steps, steps_of(reference, name))
        if len(steps):
            found.append(_finding(subject, name, measure.signal, measures.title(name, measure), steps))
    return found


def _are_skipped_steps(attempt: Attempt, reference: Attempt | None) -> bool:
    """In fp16 a few updates overflow and are skipped. Where the precision is unknown, the reference must have some."""
    precision = attempt.facts.get("precision")
    usual = len(steps_of(reference, "grad_norm"))
    may_be_fp16 = precision == "fp16" or (precision not in ("fp32", "bf16") and usual > 0)
    return may_be_fp16 and is_sound(attempt) and len(steps_of(attempt, "grad_norm")) <= 2 * usual + BORDERLINE_SKIPS


def _finding(subject: Subject, name: str, signal: str, title: str, steps: Steps) -> Finding:
    summary = f"{title} is not finite at step {steps[0]}"
    summary += f" and at {len(steps) - 1:,} more." if len(steps) > 1 else "."
    precision_is_unknown = subject.attempt.facts.get("precision") not in ("fp32", "bf16", "fp16")
    if name == "grad_norm" and precision_is_unknown and is_sound(subject.attempt) and len(steps) <= BORDERLINE_SKIPS:
        summary += " If the job trains in fp16, which skips such steps, give its precision."
    return subject.finding(signal, name, int(steps[0]), summary, shape="nan")
