"""Judges one attempt against one reference."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

from runner.judge import findings, measures, noise, tokens
from runner.judge.deviation import Deviation, compare
from runner.judge.findings import Subject
from runner.judge.noise import Band
from runner.judge.references import ReferenceKey, References, is_sound, same_inputs, skipped_steps
from runner.judge.verdict import Finding
from runner.plan.cells import Cell
from runner.protocol.scenarios import SCENARIOS
from runner.store.attempt import Attempt, Check, Trace

_OF_TRAINING = ({"loss"}, {"update"}, {"grad_norm", "measured_grad_norm"})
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
    attempt: Attempt
    target: ReferenceKey
    findings: list[Finding] = field(default_factory=list)
    deviations: dict[str, Deviation] = field(default_factory=dict)
    bands: dict[str, Band] = field(default_factory=dict)
    missing: dict[str, set[tuple[int, str]]] = field(default_factory=dict)  # by measure, its steps and tensors
    checks: dict[str, Check] = field(default_factory=dict)
    gap: str | None = None  # why a want of findings does not show that the attempt is right
    nearly_right: bool = False  # its gap is only that the bands are too narrow to clear it

    @property
    def compared(self) -> set[str]:
        return {*self.deviations, *self.checks}

    @property
    def right(self) -> bool:
        return not self.findings and self.gap is None

    @property
    def failure(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.signal in _FAILURES), None)

    @property
    def usable(self) -> bool:
        """As a baseline to compare another wrong attempt with."""
        return self.failure is None and not any(finding.shape == "nan" for finding in self.findings)


@dataclass(frozen=True)
class Assessor:
    references: References
    steps: int
    user_bands: dict[str, float]

    def of_cell(self, cell: Cell, attempt: Attempt) -> Assessment:
        target = self.references.target(cell, attempt)
        own = self.references.is_the_control(cell)
        subject = Subject(attempt, cell, "the baseline" if own else f"the {target.kind}")
        reference = self.references.reference("baseline" if own else attempt.stack, target)
        assessment = self._assess(subject, target, reference, cell.lossy)
        seen = attempt.series("world_size").get(1, cell.ranks)
        if seen != cell.ranks:
            summary = f"The driver saw a world size of {seen:.0f}, where {cell.ranks} ranks were launched."
            assessment.findings.insert(0, subject.finding("world_size", "world_size", 1, summary))
        applied = self.steps - len(skipped_steps(cell, attempt))
        if applied < max(2, self.steps / 2):
            assessment.gap = f"it applied only {applied} of {self.steps} updates; raise steps"
        return assessment

    def of_reference(self, cell: Cell, target: ReferenceKey, attempt: Attempt, baseline: Attempt) -> Assessment:
        subject = Subject(attempt, cell, f"the baseline's {target.kind}", of_reference=True)
        return self._assess(subject, target, baseline, lossy=False)

    def _assess(self, subject: Subject, target: ReferenceKey, reference: Attempt | None, lossy: bool) -> Assessment:
        attempt = subject.attempt
        assessment = Assessment(attempt, target, gap=self._why_not_comparable(subject, target, reference))
        if assessment.gap is None and reference is not None:
            assessment = self._compared(subject, target, reference, lossy)
        step = next((step for step, loss in attempt.series("loss").items() if not math.isfinite(loss)), None)
        compared = assessment.deviations.get("loss")
        unjudged = compared is None or step not in compared.observed.steps  # a log can go on beyond the baseline's
        if step and unjudged and (assessment.gap or attempt.facts.get("logged")):
            summary = f"Loss is not finite at step {step}."
            assessment.findings.append(subject.finding("loss", "loss", step, summary, shape="nan"))

        if attempt.status in _FAILURES:
            assessment.findings.append(findings.of_failure(subject, self.steps))
        if attempt.status != "ok":
            assessment.gap = f"it {_NO_EVIDENCE[attempt.status]}: {attempt.summary}"
        elif assessment.gap is None:
            whole = assessment.compared - set(assessment.missing)
            if lacking := next((names for names in _essential(subject) if not names & whole), None):
                assessment.gap = f"its {min(lacking)} is missing"
            elif reference and attempt.facts.get("logged"):
                assessment.gap = _why_too_short(attempt, reference, self.references.steps_asked)
        assessment.findings = findings.in_order(assessment.findings)
        return assessment

    def _compared(self, subject: Subject, target: ReferenceKey, reference: Attempt, lossy: bool) -> Assessment:
        measured = self.references.bands(target)
        assessment = Assessment(
            subject.attempt, target, bands=noise.adjust(measured.by_measure, self.user_bands, lossy)
        )
        _compare(assessment, subject, reference)
        if not (measured.too_narrow and assessment.findings):
            return assessment
        # Bands that miss some honest noise can clear a cell. Only what no rounding explains can condemn it.
        widest = noise.beyond_rounding(measured.by_measure, str(subject.cell.axes["precision"]))
        assessment = Assessment(subject.attempt, target, bands=noise.adjust(widest, self.user_bands, lossy))
        _compare(assessment, subject, reference)
        if not assessment.findings:
            assessment.nearly_right = True
            assessment.gap = (
                f"it is a little outside bands that are too narrow, since {measured.too_narrow}; mend that and use a "
                "new out=, or set bands.SIGNAL"
            )
        return assessment

    def _why_not_comparable(self, subject: Subject, target: ReferenceKey, reference: Attempt | None) -> str | None:
        for whose, attempt in (("it", subject.attempt), (f"its {target.kind}", reference)):
            if attempt and (why := attempt.facts.get("no_metrics")):
                return f"{whose} left no metrics: {why}"
        if reference is None:
            return f"its {target.kind} did not finish"
        if reference.status != "ok":
            return f"its {target.kind} {_NO_EVIDENCE[reference.status]}: {reference.summary}"
        if not is_sound(reference):
            return f"its {target.kind} is not finite, or lacks its loss or updates"
        if not same_inputs(subject.attempt, reference):
            return f"it did not read the same weights and batches as its {target.kind}"
        if skipped_steps(subject.cell, subject.attempt) != skipped_steps(subject.cell, reference):
            return f"it skipped other fp16 steps than its {target.kind}"
        bands = self.references.bands(target)
        return bands.problem or (None if "loss" in self.user_bands else bands.too_wide)


def _why_too_short(attempt: Attempt, reference: Attempt, steps_asked: int | None) -> str | None:
    """A log is judged only where its reference has the same steps."""
    own, theirs = attempt.traces["loss"].steps, reference.traces["loss"].steps
    if own[-1] > theirs[-1]:
        return f"it logs {own[-1]} steps, and the run that it is held to only {theirs[-1]}; find why that one stops"
    if own[-1] < 2:
        return "it logs only its first loss, which is from before any update; log at every step"
    interval = max(after - before for before, after in itertools.pairwise((0, *own)))
    if steps_asked and own[-1] + interval <= steps_asked and not attempt.facts.get("steps_counted"):
        return f"its log ends at step {own[-1]} of {steps_asked}; find why it stops, or lower steps"
    return None


def _essential(subject: Subject) -> list[set[str]]:
    """One measure of each set must have been compared in full, or a pass would mean little."""
    cell = subject.cell
    scenario = SCENARIOS[cell.scenario.reference] if subject.of_reference else cell.scenario
    follows_the_reference = scenario.trains and (subject.of_reference or not cell.shuffles)
    return [*(_OF_TRAINING if follows_the_reference else ()), *({name} for name in scenario.shows)]


def _compare(assessment: Assessment, subject: Subject, reference: Attempt) -> None:
    attempt = subject.attempt
    for name, (expected, band) in _references(assessment.bands, subject, reference).items():
        observed = attempt.traces.get(name)
        if expected is None or observed is None or band is None:
            assessment.missing[name] = {(0, "")}
            continue
        assessment.bands[name], assessment.deviations[name] = band, compare(observed, expected, band)
        lacking = {(step, "") for step in set(expected.steps) - set(observed.steps)}
        lacking |= {(0, tensor) for tensor in set(expected.tensors) - set(observed.tensors)}
        if lacking:
            assessment.missing[name] = lacking

    loss = assessment.deviations.get("loss")
    loss_agrees = loss is not None and not loss.outside and attempt.status == "ok"
    assessment.findings += [
        findings.of_deviation(subject, name, deviation, loss_agrees)
        for name, deviation in assessment.deviations.items()
        if deviation.outside
    ]
    checks = assessment.checks = attempt.checks | tokens.check(attempt, reference, assessment.bands)
    assessment.missing |= {name: {(0, "")} for name in reference.checks if name not in checks}
    for name, check in checks.items():
        usual = reference.checks.get(name) if assessment.target.kind == "reference" else None
        if set(check.broken) - set(usual.broken if usual else ()):
            assessment.findings.append(findings.of_check(subject, name, check))


def _references(
    bands: dict[str, Band], subject: Subject, reference: Attempt
) -> dict[str, tuple[Trace | None, Band | None]]:
    """For each measure, what it should be and how nearly."""
    attempt, own_order = subject.attempt, subject.cell.shuffles and not subject.of_reference
    found: dict[str, tuple[Trace | None, Band | None]] = {}
    for name in dict.fromkeys([*bands, *reference.traces, *attempt.traces]):
        measure = measures.find(name)
        if measure is None:
            continue
        if measure.against and name in attempt.traces:
            expected, band = attempt.traces.get(measure.against), bands.get(measure.against)
            if expected:  # from where this measure begins, which for a resume is after the break
                begins = min(attempt.traces[name].steps)
                expected = expected.select([step for step in expected.steps if step >= begins], expected.tensors)
            found[name] = expected, band and band.at_least(measure.least_band)
        elif (name in bands or name in reference.traces) and (not own_order or measure.exact or name == "weights"):
            found[name] = reference.traces.get(name), bands.get(name)
    return found
