"""Compares each measure and check that the probes recorded in an attempt with the reference's."""

from __future__ import annotations

from typing import NamedTuple

from runner.dsconfig import keys
from runner.judge import deviation, deviation_findings, findings, measures, tokens
from runner.judge.assessment import EVERYTHING, Assessment
from runner.judge.findings import Subject
from runner.judge.noise import Band
from runner.protocol.measures import Measure
from runner.store.attempt import Attempt, Trace, are_equal


def compare(assessment: Assessment, subject: Subject, reference: Attempt) -> None:
    """Fills in the assessment's deviations, checks, findings and what is missing."""
    _compare_traces(assessment, subject, reference)
    _compare_checks(assessment, subject, reference)


def _compare_traces(assessment: Assessment, subject: Subject, reference: Attempt) -> None:
    attempt = subject.attempt
    expectations = _expectations(assessment.bands, subject, reference)
    for name, (_, expected, band) in expectations.items():
        observed = attempt.traces.get(name)
        if expected is None or observed is None or band is None:
            assessment.missing[name] = {EVERYTHING}
            continue
        assessment.bands[name] = band
        assessment.deviations[name] = deviation.compare(observed, expected, band)
        lacked_steps = () if are_equal(expected.steps, observed.steps) else set(expected.steps) - set(observed.steps)
        missing = {(step, "") for step in lacked_steps}
        missing |= {(0, tensor) for tensor in set(expected.tensors) - set(observed.tensors)}
        if missing:
            assessment.missing[name] = missing

    loss = assessment.deviations.get("loss")
    loss_agrees = loss is not None and not loss.outside and attempt.status == "ok"
    for name, found in assessment.deviations.items():
        if found.outside:
            measure = expectations[name].measure
            finding = deviation_findings.describe(subject, name, measure, found, loss_agrees)
            assessment.findings.append(deviation_findings.with_router_loss(finding, reference, subject.cell))


def _compare_checks(assessment: Assessment, subject: Subject, reference: Attempt) -> None:
    assessment.checks = subject.attempt.checks | tokens.check(subject.attempt, reference, assessment.bands)
    for name in reference.checks:
        if name not in assessment.checks:
            assessment.missing[name] = {EVERYTHING}
    for name, check in assessment.checks.items():
        if name == "state_precision" and _asks_for_half_precision_state(subject):
            continue
        broken = set(check.broken)
        if assessment.reference_key.kind == "reference" and name in reference.checks:
            broken -= set(reference.checks[name].broken)  # what plain PyTorch does too is no fault
        if broken:
            assessment.findings.append(findings.of_check(subject, name, check))


class _Expectation(NamedTuple):
    measure: Measure
    trace: Trace | None
    band: Band | None


def _expectations(bands: dict[str, Band], subject: Subject, reference: Attempt) -> dict[str, _Expectation]:
    """By name, what each judged trace should be, and how nearly."""
    attempt = subject.attempt
    has_other_batches = subject.cell.shuffles and not subject.of_reference
    expectations = {}
    for name in dict.fromkeys([*bands, *reference.traces, *attempt.traces]):
        measure = measures.find(name, attempt, reference)
        if measure is None or (subject.as_production and name not in attempt.traces):
            continue
        if measure.against and name in attempt.traces:
            expectations[name] = _from_the_same_attempt(attempt, name, measure, measure.against, bands)
        elif name in bands or name in reference.traces:
            depends_on_batches = not measure.exact and name != "weights"
            expected = reference.traces.get(name)
            if expected and subject.as_production and name == "update":  # which is read only once training is over
                expected = expected.select([expected.steps[-1]], expected.tensors)
            if not (has_other_batches and depends_on_batches):
                expectations[name] = _Expectation(measure, expected, bands.get(name))
    return expectations


def _from_the_same_attempt(
    attempt: Attempt, name: str, measure: Measure, against: str, bands: dict[str, Band]
) -> _Expectation:
    expected = attempt.traces.get(against)
    if expected:  # from where this measure begins, which for a resume is after the checkpoint
        first_step = min(attempt.traces[name].steps)
        expected = expected.select([step for step in expected.steps if step >= first_step], expected.tensors)
    band = bands[against].at_least(measure.least_band) if against in bands else None
    return _Expectation(measure, expected, band)


def _asks_for_half_precision_state(subject: Subject) -> bool:
    config = subject.cell.ds_config or {}
    in_half_precision = any(keys.get(config, key) for key in keys.HALF_PRECISION_STATE)
    return in_half_precision or keys.get(config, "optimizer.params.fp32_optimizer_states") is False
