"""Adds what a command's probes show to what its log has shown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from runner.formatting import count, listing, percent
from runner.judge import against_reference, findings, measures, noise
from runner.judge.assessment import Assessment
from runner.judge.findings import Subject
from runner.judge.logs.non_finite import BORDERLINE_SKIPS
from runner.judge.probed import records
from runner.judge.probed.bands import ProbeBands
from runner.judge.verdict import Finding
from runner.store.attempt import Attempt, Check

_MUST_BE_COMPARED = (*records.ESSENTIAL, "measured_grad_norm", "resumed_loss", "resumed_update")
_TOO_WIDE = 0.5  # a band on the first gradient norm with which the probes cannot stand in for the log
_FIXED_BANDS = "No repeat of the baseline showed any noise, so the probes' bands are fixed, and wide."


def add(
    of_the_log: Assessment,
    subject: Subject,
    reference: Attempt,
    bands: ProbeBands,
    user_bands: Mapping[str, float],
    steps_asked: int | None,
) -> Assessment:
    """Both attempts have finished, and the reference has probes."""
    probed = records.of(subject.attempt)
    expected = records.of(reference)
    assert expected is not None
    if probed is None:
        why = records.why_none(subject.attempt)
        gap = (
            f"the probes could read {subject.against} and not it, since {why}; command.probes=false judges by the logs"
        )
        return replace(of_the_log, gap=gap)
    if bands.unseeded:
        if "loss" in user_bands:
            return replace(of_the_log, notes=[f"It rests on its logs alone, since {bands.unseeded}."])
        return replace(of_the_log, gap=f"{bands.unseeded}, or set bands.loss")

    last_step = _last_comparable_step(probed, expected, bands)
    assessment = replace(of_the_log, findings=[], missing={}, is_probed=True)
    assessment.bands = _bands_for(probed, expected, noise.adjust(bands.by_measure, user_bands, subject.cell.lossy))
    compared = replace(records.up_to(probed, last_step), checks=_new_faults(probed, expected))
    against_reference.compare(assessment, replace(subject, attempt=compared), records.up_to(expected, last_step))
    assessment.missing = {name: lacks for name, lacks in assessment.missing.items() if name in _MUST_BE_COMPARED}
    if subject.as_production:  # whose gradients are read only in its first step
        assessment.missing.pop("measured_grad_norm", None)

    is_in_full = last_step >= min(records.last_step(probed), records.last_step(expected))
    assessment.gap = _why_too_little(assessment, probed, expected, steps_asked)
    if assessment.gap is None and of_the_log.gap:
        if _logs_less(subject.attempt, reference, of_the_log):
            assessment.gap = of_the_log.gap
        elif limit := _what_the_probes_leave_open(assessment, None if is_in_full else last_step):
            assessment.gap = f"its probes {limit}, and {of_the_log.gap}"
            assessment.nearly_right = not assessment.findings
    assessment.missing |= of_the_log.missing
    assessment.findings = findings.in_order(
        [*assessment.findings, *_extra_skips(subject, probed, expected), *of_the_log.findings]
    )
    assessment.notes = _notes(assessment, probed, expected, bands, None if is_in_full else last_step)
    return assessment


def _last_comparable_step(probed: Attempt, expected: Attempt, bands: ProbeBands) -> int:
    """After another sample or another overflow, two healthy runs are no longer the same training."""
    partings = [records.first_other_skip(probed, expected)]
    if bands.samples_its_data:
        partings += records.other_batches(probed, expected).values()
    return min([bands.last_step, *(step - 1 for step in partings if step)])


def _bands_for(probed: Attempt, expected: Attempt, bands: dict[str, noise.Band]) -> dict[str, noise.Band]:
    """Settings are recorded by the number of their parameter group, and some versions drop an empty group."""
    groups = [{name for name in run.traces if name.startswith("lr.")} for run in (probed, expected)]
    if groups[0] == groups[1]:
        return bands
    return {name: band for name, band in bands.items() if "." not in name or name.endswith(".0")}


def _new_faults(probed: Attempt, expected: Attempt) -> dict[str, Check]:
    """What the control does too may be the job's design, such as optimizer state in half precision."""
    checks = {}
    for name, check in probed.checks.items():
        usual = expected.checks[name].broken if name in expected.checks else ()
        checks[name] = replace(check, broken=tuple(item for item in check.broken if item not in usual))
    return checks


def _why_too_little(assessment: Assessment, probed: Attempt, expected: Attempt, steps_asked: int | None) -> str | None:
    steps = records.last_step(probed)
    if steps != records.last_step(expected):
        return f"it took {count(steps, 'step')}, and the run that it is held to {records.last_step(expected)}"
    if steps < (steps_asked or 2):
        return (
            f"it took only {count(steps, 'step')} of {steps_asked or 'at least 2'}; find why it stops, or lower steps"
        )
    if not expected.traces["update"].sizes.any() or not any(expected.series("measured_grad_norm").values()):
        return "the run that it is held to has no gradients or no updates; compare runs that train"
    if "gradients" not in assessment.deviations:
        return (
            "it samples its own data or overflows, and parts from the other run before any update; qualify it in fp32"
        )
    if lacking := assessment.missing.keys() & set(records.ESSENTIAL):
        return f"it lacks tensors of the run that it is held to, in its {min(lacking)}, as if they were renamed"
    return None


def _logs_less(attempt: Attempt, reference: Attempt, of_the_log: Assessment) -> bool:
    """The probes need no log. But one that has gone missing, or has holes, is a change."""
    return "loss" in reference.traces and ("loss" not in attempt.traces or "loss" in of_the_log.missing)


def _what_the_probes_leave_open(assessment: Assessment, last_step: int | None) -> str | None:
    """Why they cannot stand in for the log. `last_step` is None if they were compared to the end."""
    if last_step is not None:
        return f"can be compared only up to step {last_step}"
    if records.trains_again(assessment.attempt):
        return "follow only its first training"
    band = assessment.bands.get("measured_grad_norm")
    return "have bands too wide to clear it" if band is None or band.size[0, 0] > _TOO_WIDE else None


def _extra_skips(subject: Subject, probed: Attempt, expected: Attempt) -> list[Finding]:
    skipped = records.skipped_steps(probed)
    usual = records.skipped_steps(expected)
    if len(skipped) <= len(usual) + BORDERLINE_SKIPS:
        return []
    return [findings.of_extra_skips(subject, skipped, usual)]


def _notes(
    assessment: Assessment, probed: Attempt, expected: Attempt, bands: ProbeBands, last_step: int | None
) -> list[str]:
    notes = [] if bands.is_measured else [_FIXED_BANDS]
    if last_step is not None:
        cause = "it samples its own data" if bands.samples_its_data else "fp16 overflows or the job ends"
        notes.append(f"The probes were compared up to step {last_step}. After it, healthy runs part, since {cause}.")
    if not assessment.findings and (widths := _typical_widths(assessment)):
        notes.append(f"The probes would have seen a change of {listing(widths, 'or')}.")
    for name, check in expected.checks.items():
        if check.broken and name in probed.checks and probed.checks[name].broken:
            title = measures.find_check(name, probed).title
            notes.append(f"{title} {findings.first_few_names(list(check.broken))}, on the baseline too.")
    return notes


def _typical_widths(assessment: Assessment) -> list[str]:
    widths = []
    for name, title in (("gradients", "a gradient"), ("update", "an update")):
        if name in assessment.deviations:
            expected = assessment.deviations[name].expected
            _, direction = assessment.bands[name].at(expected.steps, expected.tensors)
            if (moving := expected.sizes[-1] != 0).any():
                widths.append(f"{percent(float(np.median(direction[-1, moving])))} in {title}")
    return widths
