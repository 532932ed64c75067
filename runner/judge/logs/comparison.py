"""Judges one log's training curves and learning rates against another's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from runner.formatting import count, percent
from runner.judge import measures
from runner.judge.findings import Subject
from runner.judge.logs import (
    coverage,
    curve,
    difference,
    first_points,
    learning_rate,
    non_finite,
    progress,
    sentences,
    tolerances,
)
from runner.judge.logs.coverage import COMPARED_LOGS
from runner.judge.logs.curve import CurveResult
from runner.judge.logs.learning_rate import RateResult
from runner.judge.logs.repeats import Repeats
from runner.judge.verdict import Finding, SeriesResult
from runner.store.attempt import Attempt

# A pass must have been able to see a lasting change of this much in the loss.
_VISIBLE = 0.1
_VISIBLE_FROM_ANOTHER_START = 0.02
_FEWEST_FROM_ANOTHER_START = 100  # points


@dataclass
class LogComparison:
    """What one log shows beside another."""

    curves: dict[str, CurveResult] = field(default_factory=dict)
    rates: dict[str, RateResult] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    missing: dict[str, int] = field(default_factory=dict)  # by measure, the first step that it lacks. 0 for all
    gap: str | None = None  # why having no findings does not show that the two agree
    notes: list[str] = field(default_factory=list)

    def series(self) -> list[SeriesResult]:
        """The figures of each curve and learning rate, for the verdict."""
        wrong = {finding.measure for finding in self.findings}
        figures = {}
        for name, result in self.curves.items():
            apart = result.difference
            last = result.endings[-1]
            visible = apart.as_a_share(result.smallest_visible, last.start)
            figures[name] = len(apart), apart.as_a_share(last.level, last.start), visible
        for name, rate in self.rates.items():
            point = -1 if rate.first_wrong is None else rate.first_wrong
            change = rate.observed[point] / rate.expected[point] - 1 if rate.expected[point] else math.nan
            figures[name] = len(rate.steps), 0.0 if rate.first_wrong is None else float(change), rate.smallest_visible
        results = []
        for name, (points, share, visible) in figures.items():
            measure = measures.built_in(name)
            results.append(
                SeriesResult(
                    signal=measure.signal,
                    measure=name,
                    title=measures.title(name, measure),
                    points=points,
                    difference=share,
                    smallest_visible=visible,
                    answer="differs" if name in wrong else "agrees",
                )
            )
        return results


def compare(
    subject: Subject, reference: Attempt, repeats: Repeats, user_bands: Mapping[str, float], steps_asked: int | None
) -> LogComparison:
    """Both must have a loss, and the reference's must be finite."""
    attempt = subject.attempt
    covered = coverage.of(attempt, reference, steps_asked)
    comparison = LogComparison(missing=covered.missing, gap=covered.gap, notes=covered.notes)
    if attempt is reference:
        return comparison
    comparison.findings = non_finite.findings(subject, reference)
    comparison.curves = _curves(attempt, reference, repeats, user_bands)
    loss = comparison.curves.get("loss")
    comparison.rates = _rates(attempt, reference, user_bands.get("lr"), loss)

    not_finite = {finding.measure for finding in comparison.findings}
    loss_agrees = loss is not None and loss.departure is None and "loss" not in not_finite
    if why := _why_neither_trains(attempt, reference):
        comparison.gap = why
    else:
        for name, result in comparison.curves.items():
            if result.departure:
                comparison.findings.append(sentences.of_a_curve(subject, name, result, result.departure, loss_agrees))
    for name, rate in comparison.rates.items():
        if rate.first_wrong is not None and name not in not_finite:
            comparison.findings.append(sentences.of_a_learning_rate(subject, name, rate, loss_agrees))
    comparison.gap = comparison.gap or _why_not_evaluated(reference) or _why_too_noisy(loss, repeats)
    comparison.notes += _notes(comparison, attempt, repeats)
    return comparison


def _curves(
    attempt: Attempt, reference: Attempt, repeats: Repeats, user_bands: Mapping[str, float]
) -> dict[str, CurveResult]:
    precision = reference.facts.get("precision", "")
    # A command is the same command each time, so its repeats show whether it is seeded.
    is_seeded = reference.facts["inputs"] != COMPARED_LOGS and repeats.start_alike
    shared = [name for name in reference.traces if name in attempt.traces and coverage.is_training_curve(name)]
    results: dict[str, CurveResult] = {}
    for name in sorted(shared, key=lambda name: (name != "loss", name != "grad_norm", name)):
        apart = difference.between(name, attempt, reference)
        loss = results.get("loss")
        if not len(apart) or (loss is None and name != "loss"):
            continue
        tolerance = tolerances.of(name, precision, user_bands.get("grad_norm" if name == "grad_norm" else "loss"))
        of_repeats = repeats.differences(name, with_other_starts=loss is not None and loss.starts_differently)
        result = curve.compare(apart, tolerance, of_repeats, loss, is_seeded)
        if name == "loss" and result.starts_differently and repeats.any_starts_differently:
            of_repeats = repeats.differences(name, with_other_starts=True)
            result = curve.compare(apart, tolerance, of_repeats, starts_differently=True)
        results[name] = result
    return results


def _rates(
    attempt: Attempt, reference: Attempt, by_hand: float | None, loss: CurveResult | None
) -> dict[str, RateResult]:
    # A schedule that really is a step ahead moves the first losses.
    may_shift = loss is None or loss.starts_differently or first_points.stay_close(loss.difference, loss.tolerance)
    shared = [name for name in reference.traces if name in attempt.traces and name.partition(".")[0] == "lr"]
    results = {name: learning_rate.compare(name, attempt, reference, by_hand, may_shift) for name in shared}
    return {name: result for name, result in results.items() if result.observed.any() or result.expected.any()}


def _why_neither_trains(attempt: Attempt, reference: Attempt) -> str | None:
    failure = progress.failure(reference)
    if failure is None or progress.failure(attempt) != failure:
        return None
    return f"both runs {failure}, so their agreement would show nothing; compare runs that train"


def _why_not_evaluated(reference: Attempt) -> str | None:
    for name in reference.traces:
        if name.startswith("eval_loss") and len(steps := non_finite.steps_of(reference, name)):
            return f"the run that it is held to has no finite {name} at step {steps[0]}; mend that evaluation"
    return None


def _why_too_noisy(loss: CurveResult | None, repeats: Repeats) -> str | None:
    if loss is None:
        return "the two have no finite loss at the same step"
    is_zero_by_design = not loss.difference.expected.any()  # as in GRPO. Such a log has a gradient norm to judge by
    if loss.tolerance.by_hand is not None or is_zero_by_design:
        return None
    visible = percent(loss.difference.as_a_share(loss.smallest_visible, loss.endings[-1].start))
    if loss.starts_differently and not repeats.any_starts_differently:
        if loss.smallest_visible <= _VISIBLE_FROM_ANOTHER_START and len(loss.difference) >= _FEWEST_FROM_ANOTHER_START:
            return None
        return (
            f"the runs start differently, and {count(len(loss.difference), 'point')} that can hide a lasting change of "
            f"{visible} are too few to judge by; use the same seed, weights and data, or add repeats with other seeds"
        )
    if loss.smallest_visible <= _VISIBLE:
        return None
    if loss.difference.rounding.mean() > _VISIBLE / 2:
        return "the loss is rounded too widely to judge by; log more digits"
    return f"the runs are so noisy that a lasting change of {visible} would not show; run longer, or set bands.loss"


def _notes(comparison: LogComparison, attempt: Attempt, repeats: Repeats) -> list[str]:
    source = "the curves themselves"
    if repeats.runs:
        source += f", and from {count(len(repeats.runs), 'repeat')} of the baseline"
    notes = [f"Noise is taken from {source}."]
    loss = comparison.curves.get("loss")
    if loss and loss.starts_differently:
        notes.append(f"{_first_losses(loss)} Only lasting changes, long stretches and repeated spikes are judged.")
    elif loss and not loss.departure and first_points.first_loss_differs(loss.difference):
        notes.append(_first_losses(loss))
    wrong = {finding.measure for finding in comparison.findings}
    for name, result in comparison.curves.items():
        if name not in wrong and len(result.spikes.points):
            title = measures.title(name, measures.built_in(name))
            step = result.difference.steps[result.spikes.points[0]]
            spikes = count(len(result.spikes.points), "spike")
            notes.append(
                f"{title} has {spikes} that the other run has not, the first at step {step}. Healthy runs have a few."
            )
    if any(rate.shifted for rate in comparison.rates.values()):
        notes.append(
            "The learning rates agree only when moved by one step, as if one is logged before the scheduler's step."
        )
    if "grad_norm" not in wrong and len(non_finite.steps_of(attempt, "grad_norm")):
        notes.append(non_finite.OVERFLOWS)
    if "grad_norm" not in comparison.curves and not comparison.gap:
        notes.append("No gradient norm was compared. Many faults hardly move the loss.")
    return notes


def _first_losses(loss: CurveResult) -> str:
    point = first_points.first_telling_point(loss.difference)
    apart = percent(abs(math.expm1(loss.difference.relative[point])))
    return f"The runs start differently: their losses are {apart} apart at step {loss.difference.steps[point]}."
