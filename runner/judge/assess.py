"""Judges one attempt against one reference."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.judge import deviation_findings, findings, measures, noise, tokens
from runner.judge.deviation import Deviation, compare
from runner.judge.findings import Subject
from runner.judge.logs import comparison, non_finite
from runner.judge.logs.comparison import LogComparison
from runner.judge.noise import Band
from runner.judge.references import ReferenceKey, References, is_sound, same_inputs, skipped_steps
from runner.judge.verdict import Finding
from runner.plan.cells import Cell
from runner.protocol.measures import Measure
from runner.protocol.scenarios import SCENARIOS
from runner.store.attempt import Attempt, Check, Trace

_OF_TRAINING = ({"loss"}, {"update"}, {"grad_norm", "measured_grad_norm"})
_EVERYTHING = (0, "")  # in `Assessment.missing`, for a measure that was not recorded at all
_FAILURES = ("crash", "hang")
_NO_EVIDENCE = {
    "lost": "was cut short",
    "worker_fault": "met a fault in the runner's own worker",
    "unusable": "could not start",
    "unsupported": "is not supported",
    "crash": "crashed",
    "hang": "hung",
}


@dataclass
class Assessment:
    """What comparing one attempt with its reference has shown."""

    attempt: Attempt
    reference_key: ReferenceKey
    findings: list[Finding] = field(default_factory=list)
    deviations: dict[str, Deviation] = field(default_factory=dict)
    bands: dict[str, Band] = field(default_factory=dict)
    missing: dict[str, set[tuple[int, str]]] = field(default_factory=dict)  # by measure, its steps and tensors
    checks: dict[str, Check] = field(default_factory=dict)
    log: LogComparison | None = None  # in place of the deviations, for a job that is known only by its log
    gap: str | None = None  # why having no findings does not show that the attempt is right
    nearly_right: bool = False  # its gap is only that the bands are too narrow to clear it

    @property
    def compared(self) -> set[str]:
        """The names of the measures and checks that were compared, in full or in part."""
        return {*self.deviations, *self.checks}

    @property
    def right(self) -> bool:
        """Whether it is shown to be right."""
        return not self.findings and self.gap is None

    @property
    def failure(self) -> Finding | None:
        """Its crash or hang, if it has one."""
        return next((finding for finding in self.findings if finding.signal in _FAILURES), None)

    @property
    def usable(self) -> bool:
        """Whether it can serve as a baseline to compare another wrong attempt with."""
        return self.failure is None and not any(finding.shape == "nan" for finding in self.findings)


@dataclass(frozen=True)
class Assessor:
    """Assesses the attempts of one run. `user_bands` replace the measured ones, by signal."""

    references: References
    steps: int
    user_bands: dict[str, float]

    def of_cell(self, cell: Cell, attempt: Attempt) -> Assessment:
        """A cell's attempt against its own stack's reference, or for a control against the baseline's run of it."""
        key = self.references.key_of(cell, attempt)
        if self.references.is_the_control(cell):
            subject = Subject(attempt, cell, "the baseline")
            reference = self.references.reference("baseline", key)
        else:
            subject = Subject(attempt, cell, f"the {key.kind}")
            reference = self.references.reference(attempt.stack, key)
        assessment = self._assess(subject, key, reference, cell.lossy)

        world_size = attempt.series("world_size").get(1, cell.ranks)
        if world_size != cell.ranks:
            summary = f"The driver saw a world size of {world_size:.0f}, where {cell.ranks} ranks were launched."
            assessment.findings.insert(0, subject.finding("world_size", "world_size", 1, summary))
        applied = self.steps - len(skipped_steps(cell, attempt))
        if applied < max(2, self.steps / 2):
            assessment.gap = f"it applied only {applied} of {self.steps} updates; raise steps"
        return assessment

    def of_reference(self, cell: Cell, key: ReferenceKey, attempt: Attempt, baseline: Attempt) -> Assessment:
        """A candidate's run of a reference against the baseline's run of it."""
        subject = Subject(attempt, cell, f"the baseline's {key.kind}", of_reference=True)
        return self._assess(subject, key, baseline, lossy=False)

    def of_a_log(self, subject: Subject, key: ReferenceKey, reference: Attempt) -> Assessment:
        """One log against another, with the noise of that reference's repeats."""
        if "loss" not in subject.attempt.traces:  # it failed before its log was read
            return Assessment(subject.attempt, key, gap="its loss is missing")
        repeats = self.references.bands(key).repeats
        assert repeats is not None, "the reference is a log whose repeats have ended"
        log = comparison.compare(subject, reference, repeats, self.user_bands, self.references.steps_asked)
        missing = {name: {(step, "")} for name, step in log.missing.items()}
        return Assessment(subject.attempt, key, list(log.findings), missing=missing, log=log, gap=log.gap)

    def _assess(self, subject: Subject, key: ReferenceKey, reference: Attempt | None, lossy: bool) -> Assessment:
        attempt = subject.attempt
        assessment = Assessment(attempt, key, gap=self._why_not_comparable(subject, key, reference))
        if assessment.gap is None and reference is not None:
            assessment = self._compared(subject, key, reference, lossy)
        if not attempt.facts.get("logged"):
            assessment.findings += _uncompared_nan(assessment, subject)
        elif assessment.log is None:
            assessment.findings += non_finite.findings(subject, reference)
        if attempt.status in _FAILURES:
            assessment.findings.append(findings.of_failure(subject, self.steps))
        assessment.findings = findings.in_order(assessment.findings)

        if attempt.status != "ok":
            assessment.gap = f"it {_NO_EVIDENCE[attempt.status]}: {attempt.summary}"
        elif assessment.gap is None and assessment.log is None:
            assessment.gap = _why_too_little(assessment, subject)
        return assessment

    def _compared(self, subject: Subject, key: ReferenceKey, reference: Attempt, lossy: bool) -> Assessment:
        measured = self.references.bands(key)
        if measured.repeats is not None:
            return self.of_a_log(subject, key, reference)
        assessment = Assessment(subject.attempt, key, bands=noise.adjust(measured.by_measure, self.user_bands, lossy))
        _compare(assessment, subject, reference)
        if not (measured.too_narrow and assessment.findings):
            return assessment
        # Bands that miss some healthy noise can clear a cell. Only what no rounding explains can fail it.
        widest = noise.beyond_rounding(measured.by_measure, str(subject.cell.axes["precision"]))
        assessment = Assessment(subject.attempt, key, bands=noise.adjust(widest, self.user_bands, lossy))
        _compare(assessment, subject, reference)
        if not assessment.findings:
            assessment.nearly_right = True
            assessment.gap = (
                f"it is a little outside bands that are too narrow, since {measured.too_narrow}; mend that and use a "
                "new out=, or set bands.SIGNAL"
            )
        return assessment

    def _why_not_comparable(self, subject: Subject, key: ReferenceKey, reference: Attempt | None) -> str | None:
        for whose, attempt in (("it", subject.attempt), (f"its {key.kind}", reference)):
            if attempt and (why := attempt.facts.get("no_metrics")):
                return f"{whose} left no metrics: {why}"
        if reference is None:
            return f"its {key.kind} did not finish"
        if reference.status != "ok":
            return f"its {key.kind} {_NO_EVIDENCE[reference.status]}: {reference.summary}"
        if not is_sound(reference) and reference.facts.get("logged"):
            both = "both runs diverge" if not is_sound(subject.attempt) else f"{subject.against} diverges"
            return f"{both}, to a loss or a gradient norm that is not finite; compare runs that train"
        if not is_sound(reference):
            return f"its {key.kind} is not finite, or lacks its loss or updates"
        if not same_inputs(subject.attempt, reference):
            return f"it did not read the same weights and batches as its {key.kind}"
        if skipped_steps(subject.cell, subject.attempt) != skipped_steps(subject.cell, reference):
            return f"it skipped other fp16 steps than its {key.kind}"
        bands = self.references.bands(key)
        return bands.problem or (None if "loss" in self.user_bands else bands.too_wide)


def _why_too_little(assessment: Assessment, subject: Subject) -> str | None:
    compared_in_full = assessment.compared - set(assessment.missing)
    for alternatives in _essential(subject):
        if not alternatives & compared_in_full:
            return f"its {min(alternatives)} is missing"
    return None


def _essential(subject: Subject) -> list[set[str]]:
    """One measure of each set must have been compared in full, or a pass would mean little."""
    cell = subject.cell
    scenario = SCENARIOS[cell.scenario.reference] if subject.of_reference else cell.scenario
    follows_the_reference = scenario.trains and (subject.of_reference or not cell.shuffles)
    return [*(_OF_TRAINING if follows_the_reference else ()), *({name} for name in scenario.shows)]


def _uncompared_nan(assessment: Assessment, subject: Subject) -> list[Finding]:
    """A loss that is not finite needs no reference, and there may be none."""
    attempt = subject.attempt
    step = next((step for step, loss in attempt.series("loss").items() if not math.isfinite(loss)), None)
    compared = assessment.deviations.get("loss")
    was_compared = compared is not None and step in compared.observed.steps
    if not step or was_compared or not assessment.gap:
        return []
    return [subject.finding("loss", "loss", step, f"Loss is not finite at step {step}.", shape="nan")]


def _compare(assessment: Assessment, subject: Subject, reference: Attempt) -> None:
    """Fills in the assessment's deviations, checks, findings and what is missing."""
    _compare_traces(assessment, subject, reference)
    _compare_checks(assessment, subject, reference)


def _compare_traces(assessment: Assessment, subject: Subject, reference: Attempt) -> None:
    attempt = subject.attempt
    expectations = _expectations(assessment.bands, subject, reference)
    for name, (_, expected, band) in expectations.items():
        observed = attempt.traces.get(name)
        if expected is None or observed is None or band is None:
            assessment.missing[name] = {_EVERYTHING}
            continue
        assessment.bands[name] = band
        assessment.deviations[name] = compare(observed, expected, band)
        missing = {(step, "") for step in set(expected.steps) - set(observed.steps)}
        missing |= {(0, tensor) for tensor in set(expected.tensors) - set(observed.tensors)}
        if missing:
            assessment.missing[name] = missing

    loss = assessment.deviations.get("loss")
    loss_agrees = loss is not None and not loss.outside and attempt.status == "ok"
    for name, deviation in assessment.deviations.items():
        if deviation.outside:
            measure = expectations[name].measure
            assessment.findings.append(deviation_findings.describe(subject, name, measure, deviation, loss_agrees))


def _compare_checks(assessment: Assessment, subject: Subject, reference: Attempt) -> None:
    assessment.checks = subject.attempt.checks | tokens.check(subject.attempt, reference, assessment.bands)
    for name in reference.checks:
        if name not in assessment.checks:
            assessment.missing[name] = {_EVERYTHING}
    for name, check in assessment.checks.items():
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
        if measure is None:
            continue
        if measure.against and name in attempt.traces:
            expectations[name] = _from_the_same_attempt(attempt, name, measure, measure.against, bands)
        elif name in bands or name in reference.traces:
            depends_on_batches = not measure.exact and name != "weights"
            if not (has_other_batches and depends_on_batches):
                expectations[name] = _Expectation(measure, reference.traces.get(name), bands.get(name))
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
