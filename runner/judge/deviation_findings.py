"""The finding for a measure that is outside its band."""

from __future__ import annotations

import math

import numpy as np

from runner.formatting import percent
from runner.judge import measures, shapes
from runner.judge.deviation import Deviation
from runner.judge.findings import WORST_TENSORS, Subject, first_few_names
from runner.judge.shapes import Recognised
from runner.judge.verdict import Finding
from runner.plan.cells import Cell
from runner.protocol.measures import Measure
from runner.store.attempt import SCALAR, Attempt

_WHOLE_WITHIN = 0.02


def describe(subject: Subject, name: str, measure: Measure, deviation: Deviation, loss_agrees: bool) -> Finding:
    """Its figures are those of the first step outside the band, and of the worst tensor there."""
    recognised = shapes.recognise(deviation, subject.cell)
    frozen = shapes.frozen(deviation) if recognised.shape == "frozen" else []
    columns = _columns_outside(deviation, frozen)
    worst = deviation.first_row, columns[0]
    step = deviation.observed.steps[deviation.first_row]
    observed = float(deviation.observed.sizes[worst])
    expected = float(deviation.expected.sizes[worst])
    band = float(deviation.width[worst])
    excess = float(deviation.excess[worst])

    against = _compared_with(subject, measure)
    tensors: list[str] = []
    if deviation.observed.tensors == SCALAR:
        title = measures.title(name, measure)
        figures = _figures(observed, expected, None if measure.exact else band)
        summary = _about_a_value(title, against, step, figures, recognised)
    else:
        outside = [deviation.observed.tensors[column] for column in columns]
        tensors = sorted(frozen, key=lambda tensor: tensor != outside[0]) or outside
        share = f"{len(tensors)} of {len(deviation.observed.tensors)} tensors"
        when = f"by step {step}" if name.endswith("update") else f"at step {step}"
        summary = _about_tensors(measure.title, against, when, share, tensors, recognised)
    if not measure.exact and math.isfinite(excess) and not frozen:
        summary += _against_its_limit(excess, float(deviation.limit[worst]))
    if loss_agrees and measure.signal != "loss" and not measure.against:
        summary += ", while the loss agrees"

    return subject.finding(
        measure.signal,
        name,
        step,
        " ".join([f"{summary}.", *_clues(recognised)]),
        shape=recognised.shape,
        observed=observed,
        expected=expected,
        band=band,
        excess=excess,
        factor=recognised.factor,
        factor_names=list(recognised.factor_names),
        tensors=tensors[:WORST_TENSORS],
        share_of_tensors=len(tensors) / len(deviation.observed.tensors) if tensors else None,
    )


def with_router_loss(finding: Finding, reference: Attempt, cell: Cell) -> Finding:
    """Adds a sentence if the first loss is off by a whole multiple of the router's part of it."""
    router_loss = reference.facts.get("router_loss")
    if not router_loss or (finding.measure, finding.step) != ("loss", 1) or finding.shape == "nan":
        return finding
    assert finding.observed is not None
    assert finding.expected is not None
    times = 1 + (finding.observed - finding.expected) / router_loss
    if abs(times - round(times)) > _WHOLE_WITHIN or round(times) == 1 or times < -_WHOLE_WITHIN:
        return finding
    sentence = f"The router loss is counted {round(times)} times"
    if round(times) == cell.ranks * int(cell.axes["grad_accum"]):
        sentence += ", once for each micro-batch of a step"
    return finding.model_copy(update={"summary": f"{finding.summary} {sentence}."})


def _columns_outside(deviation: Deviation, frozen: list[str]) -> list[int]:
    """Of the first step that is outside the band: the frozen tensors first, and otherwise the worst first."""
    excess = deviation.excess[deviation.first_row]
    columns = [int(column) for column in np.argsort(-excess, kind="stable") if excess[column] > 1]
    return sorted(columns, key=lambda column: deviation.observed.tensors[column] not in frozen)


def _compared_with(subject: Subject, measure: Measure) -> str:
    if not measure.against:
        return subject.against
    return "the unbroken run" if measure.signal == "resume" else "the run's own"


def _about_a_value(title: str, against: str, step: int, figures: str, recognised: Recognised) -> str:
    if recognised.factor:
        return f"{title} is {_factor(recognised.factor)}x {against} from step {step} ({figures})"
    verbs = {"nan": "is not finite at", "spike": f"jumps from {against} at", "drift": f"drifts from {against} from"}
    return f"{title} {verbs.get(recognised.shape, f'leaves {against} at')} step {step} ({figures})"


def _about_tensors(title: str, against: str, when: str, share: str, tensors: list[str], recognised: Recognised) -> str:
    if recognised.factor:
        return f"{title} are {_factor(recognised.factor)}x those of {against} {when}, in {share}"
    if recognised.shape == "frozen":
        return f"{title} are near zero in {share} ({first_few_names(tensors)}), as if frozen"
    verb = "are not finite" if recognised.shape == "nan" else f"leave {against}"
    return f"{title} {verb} {when} in {share}; the worst is {tensors[0]}"


def _clues(recognised: Recognised) -> list[str]:
    clues = []
    if recognised.factor_names:
        clues.append(f"The factor equals {' and '.join(recognised.factor_names)}.")
    if recognised.healed_at:
        recovers = "is finite" if recognised.shape == "nan" else "heals"
        clues.append(f"It {recovers} from step {recognised.healed_at}.")
    return clues


def _figures(observed: float, expected: float, band: float | None) -> str:
    """With as many digits as it takes to tell the two apart."""
    digits = next((count for count in range(4, 12) if f"{observed:.{count - 1}g}" != f"{expected:.{count - 1}g}"), 12)
    shown = "NaN" if math.isnan(observed) else f"{observed:.{digits}g}"
    figures = f"{shown}, expected {expected:.{digits}g}"
    return figures if band is None else f"{figures} +/- {band:.1g}"


def _factor(factor: float) -> str:
    """With enough digits to show how far it is from 1."""
    digits = 2 + max(1, -math.floor(math.log10(max(abs(factor - 1), 1e-9))))
    return f"{factor:,.0f}" if factor >= 1000 else f"{factor:.{digits}g}"


def _against_its_limit(excess: float, limit: float) -> str:
    if excess * limit > 1e6:  # the reference is zero, or nearly, so that a percentage would mean nothing
        return ""
    digits = 3 if excess < 1.2 else 2
    return f", off by {percent(excess * limit, digits)} where the limit is {percent(limit, digits)}"
