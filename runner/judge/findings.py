"""Puts what is wrong into a record, with a sentence that can be pasted into a bug report."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from runner.formatting import listing, plain
from runner.judge import measures, shapes
from runner.judge.deviation import Deviation
from runner.judge.verdict import Finding
from runner.plan.cells import Cell
from runner.store.attempt import SCALAR, Attempt, Check

_WORST_TENSORS = 5
_LONGEST_MESSAGE = 500
_NAMED_IN_A_SENTENCE = 3


@dataclass(frozen=True)
class Subject:
    """The attempt that findings are about."""

    attempt: Attempt
    cell: Cell
    against: str  # what it is measured against, in words
    of_reference: bool = False

    def finding(self, signal: str, measure: str, step: int, summary: str, **details: Any) -> Finding:
        stack: Literal["baseline", "candidate"] = "baseline" if self.attempt.stack == "baseline" else "candidate"
        where = "in the control cell" if self.against.endswith("control") else "before any cell is run"
        return Finding(
            stack=stack,
            signal=signal,
            measure=measure,
            step=step,
            summary=f"The stacks differ {where}. {summary}" if self.of_reference else summary,
            attempt=self.attempt.folder,
            of_reference=self.of_reference,
            **details,
        )


def in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda one: (one.step, measures.precedence(one.measure)))


def of_failure(subject: Subject, steps: int) -> Finding:
    attempt = subject.attempt
    done = max(attempt.series("loss"), default=0)
    when = f"at step {done + 1}" if done else "before the first step ended"
    when = "after the last step" if done == steps else when
    if doing := attempt.facts.get("doing"):
        when = f"while {doing}" + (f", after step {done}" if done else "")
    if attempt.status == "hang":
        summary, alike = f"Hung {when}: {attempt.summary}.", "hang"
    else:
        message = " ".join(plain(attempt.summary).split())[:_LONGEST_MESSAGE]
        summary = f"Crashed {when}, first on rank {attempt.rank}: {message}"
        alike = signature(message)
    return subject.finding(
        attempt.status, attempt.status, min(done + 1, steps), summary, signature=alike, traceback=attempt.traceback
    )


def signature(message: str) -> str:
    """Without the addresses, paths and numbers that differ from run to run."""
    return re.sub(r"0x[0-9a-f]+|(?<!\w)/\S+|\d+", "#", " ".join(message.split()))


def of_check(subject: Subject, name: str, check: Check) -> Finding:
    measure = measures.CHECKS[name]
    summary = f"{measure.title} {some(list(check.broken))} at step {check.step}."
    return subject.finding(measure.signal, name, check.step, summary, tensors=list(check.broken[:_WORST_TENSORS]))


def of_deviation(subject: Subject, name: str, deviation: Deviation, loss_agrees: bool) -> Finding:
    measure = measures.find(name)
    assert measure is not None
    row, recognised = deviation.first_row, shapes.recognise(deviation, subject.cell)
    ranked = [int(at) for at in np.argsort(-deviation.excess[row], kind="stable") if deviation.excess[row, at] > 1]
    frozen = shapes.frozen(deviation) if recognised.shape == "frozen" else []
    ranked.sort(key=lambda at: deviation.observed.tensors[at] not in frozen)  # the figures are the first tensor's
    step, excess = deviation.observed.steps[row], float(deviation.excess[row, ranked[0]])
    observed, expected, band = (
        float(table[row, ranked[0]]) for table in (deviation.observed.sizes, deviation.expected.sizes, deviation.width)
    )
    against = subject.against
    if measure.against:
        against = "the unbroken run" if measure.signal == "resume" else "the run's own"
    if deviation.observed.tensors == SCALAR:
        group = f" of parameter group {name.partition('.')[2]}" if "." in name else ""
        figures = _figures(observed, expected, None if measure.exact else band)
        tensors, summary = [], _about_a_value(measure.title + group, against, step, figures, recognised)
    else:
        outside = [deviation.observed.tensors[at] for at in ranked]
        tensors = sorted(frozen, key=lambda name: name != outside[0]) or outside
        share = f"{len(tensors)} of {len(deviation.observed.tensors)} tensors"
        when = f"by step {step}" if name.endswith("update") else f"at step {step}"
        summary = _about_tensors(measure.title, against, when, share, tensors, recognised)
    if not measure.exact and math.isfinite(excess):
        summary += f", {_times(excess)} times the band"
    summary += ", while the loss agrees." if loss_agrees and measure.signal != "loss" and not measure.against else "."
    if recognised.factor_names:
        summary += f" The factor equals {' and '.join(recognised.factor_names)}."
    if recognised.healed_at:
        summary += f" It {'is finite' if recognised.shape == 'nan' else 'heals'} from step {recognised.healed_at}."
    return subject.finding(
        measure.signal,
        name,
        step,
        summary,
        shape=recognised.shape,
        observed=observed,
        expected=expected,
        band=band,
        excess=excess,
        factor=recognised.factor,
        factor_names=list(recognised.factor_names),
        tensors=tensors[:_WORST_TENSORS],
    )


def some(names: list[str]) -> str:
    rest = len(names) - _NAMED_IN_A_SENTENCE
    return listing([*names[:_NAMED_IN_A_SENTENCE], *([f"{rest} more"] if rest > 0 else [])])


def _about_a_value(title: str, against: str, step: int, figures: str, recognised: shapes.Recognised) -> str:
    if recognised.factor:
        return f"{title} is {_ratio(recognised.factor)}x {against} from step {step} ({figures})"
    verbs = {"nan": "is not finite at", "spike": f"jumps from {against} at", "drift": f"drifts from {against} from"}
    return f"{title} {verbs.get(recognised.shape, f'leaves {against} at')} step {step} ({figures})"


def _about_tensors(
    title: str, against: str, when: str, share: str, tensors: list[str], recognised: shapes.Recognised
) -> str:
    if recognised.factor:
        return f"{title} are {_ratio(recognised.factor)}x those of {against} {when}, in {share}"
    if recognised.shape == "frozen":
        return f"{title} are near zero in {share} ({some(tensors)}), as if frozen"
    verb = "are not finite" if recognised.shape == "nan" else f"leave {against}"
    return f"{title} {verb} {when} in {share}; the worst is {tensors[0]}"


def _figures(observed: float, expected: float, band: float | None) -> str:
    """With as many digits as it takes to tell the two apart."""
    digits = next((count for count in range(4, 12) if f"{observed:.{count - 1}g}" != f"{expected:.{count - 1}g}"), 12)
    shown = "NaN" if math.isnan(observed) else f"{observed:.{digits}g}"
    return f"{shown}, expected {expected:.{digits}g}" + ("" if band is None else f" +/- {band:.1g}")


def _ratio(factor: float) -> str:
    digits = 2 + max(1, -math.floor(math.log10(max(abs(factor - 1), 1e-9))))
    return f"{factor:,.0f}" if factor >= 1000 else f"{factor:.{digits}g}"


def _times(excess: float) -> str:
    return f"{excess:.1f}" if excess < 10 else f"{float(f'{excess:.2g}'):,.0f}" if excess < 1e9 else f"{excess:.0e}"
