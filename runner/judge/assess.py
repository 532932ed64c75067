"""Judges one attempt against one reference."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from runner.judge import against_reference, findings, noise, renamed_tensors
from runner.judge.assessment import FAILURES, Assessment
from runner.judge.findings import Subject
from runner.judge.logs import comparison, non_finite
from runner.judge.probed import comparison as probe_comparison
from runner.judge.probed import records
from runner.judge.references import (
    ReferenceKey,
    References,
    first_loss_not_finite,
    is_sound,
    same_inputs,
    skipped_steps,
)
from runner.judge.verdict import Finding
from runner.plan.cells import Cell
from runner.protocol.scenarios import SCENARIOS
from runner.store.attempt import Attempt

_OF_PRODUCTION = [{"loss"}, {"update"}]
_OF_TRAINING = [*_OF_PRODUCTION, {"grad_norm", "measured_grad_norm"}]
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory")
_NO_EVIDENCE = {
    "lost": "was cut short",
    "worker_fault": "met a fault in the runner's own worker",
    "unusable": "could not start",
    "unsupported": "is not supported",
    "crash": "crashed",
    "hang": "hung",
}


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

    def as_if_on_the_baseline(self, cell: Cell, attempt: Attempt) -> Assessment:
        """A candidate's run of a cell against the baseline's reference, since its own may follow a new default."""
        key = self.references.key_of(cell, attempt)
        reference = self.references.reference("baseline", key)
        if reference and not reference.facts.get("logged"):
            reference = renamed_tensors.as_in(attempt, reference)
        return self._assess(Subject(attempt, cell, "the baseline"), key, reference, cell.lossy)

    def of_a_log(self, subject: Subject, key: ReferenceKey, reference: Attempt) -> Assessment:
        """One log against another, with the noise of that reference's repeats."""
        if "loss" not in subject.attempt.traces:  # it failed before its log was read
            return Assessment(subject.attempt, key, gap="its loss is missing")
        repeats = self.references.bands(key).repeats
        if repeats is None:
            return Assessment(subject.attempt, key, gap="a run of the baseline left no metrics")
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
        if attempt.status in FAILURES:
            assessment.findings.append(findings.of_failure(subject, self.steps))
        assessment.findings = findings.in_order(assessment.findings)

        if attempt.status != "ok":
            assessment.gap = f"it {_NO_EVIDENCE[attempt.status]}: {attempt.summary}"
            return assessment
        if assessment.gap is None and assessment.log is None:
            assessment.gap = _why_too_little(assessment, subject)
        if reference and records.of(reference):
            assessment = self._with_its_probes(assessment, subject, reference)
        if probe := _probe_out_of_memory(attempt, reference):
            assessment.gap = f"the {probe} probe ran out of memory; use more ranks, or a smaller model or batch"
        return assessment

    def _with_its_probes(self, of_the_log: Assessment, subject: Subject, reference: Attempt) -> Assessment:
        bands = self.references.bands(of_the_log.reference_key)
        if not is_sound(reference):
            gap = f"{subject.against} diverges, to values that are not finite; compare runs that train"
            return replace(of_the_log, gap=gap)
        if bands.of_probes is None:
            why = bands.problem or "the probes could not read every repeat of the baseline; use another out="
            return replace(of_the_log, gap=why)
        steps_asked = self.references.steps_asked
        return probe_comparison.add(of_the_log, subject, reference, bands.of_probes, self.user_bands, steps_asked)

    def _compared(self, subject: Subject, key: ReferenceKey, reference: Attempt, lossy: bool) -> Assessment:
        measured = self.references.bands(key)
        if reference.facts.get("logged"):
            return self.of_a_log(subject, key, reference)
        bands = measured.by_measure
        if measured.reference and (names := renamed_tensors.new_names(measured.reference, subject.attempt)):
            bands = renamed_tensors.in_bands(bands, names)
        if subject.of_reference:
            reference = renamed_tensors.as_in(subject.attempt, reference)
        assessment = Assessment(subject.attempt, key, bands=noise.adjust(bands, self.user_bands, lossy))
        against_reference.compare(assessment, subject, reference)
        if not (measured.too_narrow and assessment.findings):
            return assessment
        # Bands that miss some healthy noise can clear a cell. Only what no rounding explains can fail it.
        widest = noise.beyond_rounding(bands, str(subject.cell.axes["precision"]))
        assessment = Assessment(subject.attempt, key, bands=noise.adjust(widest, self.user_bands, lossy))
        against_reference.compare(assessment, subject, reference)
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


def _probe_out_of_memory(attempt: Attempt, reference: Attempt | None) -> str | None:
    """It would fail on every stack alike, and the cell must not pass without it."""
    failed = attempt.measured.failed_probes | (reference.measured.failed_probes if reference else {})
    return next((probe for probe, reason in failed.items() if _OUT_OF_MEMORY.search(reason)), None)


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
    of_training = _OF_PRODUCTION if subject.as_production else _OF_TRAINING
    return [*(of_training if follows_the_reference else ()), *({name} for name in scenario.shows)]


def _uncompared_nan(assessment: Assessment, subject: Subject) -> list[Finding]:
    """A loss that is not finite needs no reference, and there may be none."""
    attempt = subject.attempt
    step = first_loss_not_finite(attempt)
    compared = assessment.deviations.get("loss")
    was_compared = compared is not None and step in compared.observed.steps
    if not step or was_compared or not assessment.gap:
        return []
    return [subject.finding("loss", "loss", step, f"Loss is not finite at step {step}.", shape="nan")]
