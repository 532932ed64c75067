"""Gives a cell its outcome, from three comparisons.

They are each stack against its own reference, the two references against each other, and the candidate against the
baseline. docs/method.md has the table.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from runner.formatting import listing
from runner.judge import findings
from runner.judge.assess import Assessor
from runner.judge.assessment import Assessment
from runner.judge.deviation import compare, is_no_worse
from runner.judge.findings import Subject
from runner.judge.logs.curve import is_clearly_nearer
from runner.judge.logs.non_finite import BORDERLINE_SKIPS
from runner.judge.references import is_sound, skipped_steps
from runner.judge.verdict import BLOCKING, Finding, Outcome
from runner.plan.cells import Cell
from runner.protocol.messages import HAS_NO_KEY

CRASH_ON_BOTH = "It crashes or hangs on both stacks, and no known issue explains that."


@dataclass(frozen=True)
class CellAttempts:
    """Every attempt at one cell on one stack, each assessed against its reference."""

    assessments: list[Assessment]

    @property
    def wrong(self) -> Assessment | None:
        """The first attempt that has findings. One that ran to its own end is preferred."""
        wrong = [assessment for assessment in self.assessments if assessment.findings]
        return min(wrong, key=lambda assessment: assessment.attempt.status == "lost", default=None)

    @property
    def right(self) -> Assessment | None:
        """The first attempt that is shown to be right."""
        if self._has_lost_a_wrong_attempt:
            return None
        return next((assessment for assessment in self.assessments if assessment.right), None)

    @property
    def representative(self) -> Assessment | None:
        """The attempt that the report shows. A retry never hides a wrong one."""
        last = self.assessments[-1] if self.assessments else None
        return self.wrong or self.right or last

    @property
    def findings(self) -> list[Finding]:
        """Those of the wrong attempt, if there is one."""
        return self.wrong.findings if self.wrong else []

    @property
    def unsupported(self) -> str | None:
        """Why the stack says that it cannot run the cell, if it does."""
        assessment = self.representative
        if assessment and assessment.attempt.status == "unsupported":
            return assessment.attempt.summary
        return None

    @property
    def gap(self) -> str:
        """Why no attempt is known to be right or wrong."""
        if self._has_lost_a_wrong_attempt:
            return "an attempt went wrong, and its records are damaged; restore them, or use another out="
        assessment = self.representative
        return assessment.gap if assessment and assessment.gap else "it has not run"

    @property
    def failed_again_when_spawned(self) -> bool:
        """Whether no attempt was right, and a repeat in spawned processes went wrong too."""
        failed = [
            assessment.attempt
            for assessment in self.assessments
            if assessment.findings or assessment.attempt.status == "unsupported"
        ]
        return self.right is None and any(attempt.cold for attempt in failed[1:])

    @property
    def _has_lost_a_wrong_attempt(self) -> bool:
        """A damaged attempt's result says that it failed, or a confirmation has nothing left to confirm."""
        if self.wrong:
            return False
        attempts = [assessment.attempt for assessment in self.assessments]
        first_kept = next((index for index, attempt in enumerate(attempts) if attempt.status != "lost"), len(attempts))
        confirms_nothing = any(attempt.confirms for attempt in attempts[: first_kept + 1])
        return confirms_nothing or any(attempt.had_failed for attempt in attempts)


@dataclass(frozen=True)
class Ruling:
    """A cell's outcome, before known issues and waivers are applied."""

    outcome: Outcome
    reason: str = ""  # for an outcome that no finding explains
    findings: list[Finding] = field(default_factory=list)


def rule_alone(attempts: CellAttempts) -> Ruling:
    """The outcome on one stack, against its reference alone."""
    if attempts.unsupported:
        return Ruling("skipped", _sentence(attempts.unsupported))
    if attempts.wrong:
        return Ruling("flaky" if attempts.right else "fail", findings=_blocking(attempts.findings))
    return Ruling("pass") if attempts.right else Ruling("incomplete", f"No evidence: {attempts.gap}.")


def rule(cell: Cell, baseline: CellAttempts, candidate: CellAttempts, assessor: Assessor) -> Ruling:
    """The outcome for a candidate. References that differ are a regression, even if each cell matches its own."""
    references = _compare_references(cell, candidate, assessor)
    ruling = _rule_on_cells(cell, baseline, candidate, assessor)
    if references is None or ruling.outcome == "skipped":
        return ruling
    if references.findings:
        return Ruling("regression", findings=[*_blocking(references.findings), *ruling.findings])
    if references.gap and ruling.outcome in ("pass", "fixed", "preexisting"):
        return Ruling("incomplete", f"The stacks' references cannot be compared: {references.gap}.", ruling.findings)
    return ruling


def with_findings(
    ruling: Ruling, found: list[Finding], sometimes: bool = False, gap: str = "", outcome: Outcome = "regression"
) -> Ruling:
    """Adds findings that block. They follow those about wrong results, and come first where only they block."""
    found = [finding.model_copy(update={"blocks": True}) for finding in found]
    if ruling.outcome in BLOCKING:
        return replace(ruling, findings=[*ruling.findings, *found])
    if found:
        return Ruling("flaky" if sometimes else outcome, findings=[*found, *ruling.findings])
    return Ruling("incomplete", gap, ruling.findings) if gap else ruling


def _compare_references(cell: Cell, candidate: CellAttempts, assessor: Assessor) -> Assessment | None:
    assessment = candidate.representative
    if assessment is None or assessor.references.is_the_control(cell):
        return None
    of_candidate = assessor.references.reference(assessment.attempt.stack, assessment.reference_key)
    of_baseline = assessor.references.reference("baseline", assessment.reference_key)
    if of_candidate is None or of_baseline is None:
        return Assessment(assessment.attempt, assessment.reference_key, gap="one did not finish")
    if not is_sound(of_baseline):
        return None
    return assessor.of_reference(cell, assessment.reference_key, of_candidate, of_baseline)


def _rule_on_cells(cell: Cell, baseline: CellAttempts, candidate: CellAttempts, assessor: Assessor) -> Ruling:
    """Settles the cases in which a side has no single answer, and picks an attempt of each for the rest."""
    all_findings = [*candidate.findings, *baseline.findings]
    if baseline.unsupported:
        return rule_alone(candidate)
    if not (candidate.wrong or candidate.right or candidate.unsupported):
        return Ruling("incomplete", f"No evidence from the candidate: {candidate.gap}.", all_findings)
    if candidate.wrong and candidate.right:
        return Ruling("flaky", findings=[*_blocking(candidate.findings), *baseline.findings])

    of_baseline = baseline.wrong or baseline.right
    if of_baseline is None and candidate.wrong:
        finished = [assessment for assessment in baseline.assessments if assessment.attempt.status == "ok"]
        of_baseline = next((assessment for assessment in finished if assessment.nearly_right), None)
    if of_baseline is None:
        return Ruling("incomplete", f"No evidence from the baseline: {baseline.gap}.", all_findings)
    assert candidate.representative is not None
    return _rule_on_attempts(cell, of_baseline, candidate.representative, all_findings, assessor)


def _rule_on_attempts(
    cell: Cell, baseline: Assessment, candidate: Assessment, all_findings: list[Finding], assessor: Assessor
) -> Ruling:
    subject = Subject(candidate.attempt, cell, "the baseline")
    if candidate.attempt.status == "unsupported" and (why := candidate.attempt.summary):
        if baseline.failure or (cell.optional and HAS_NO_KEY in why):  # a key that is gone matters only to its users
            return Ruling("skipped", _sentence(why), all_findings)
        summary = f"The baseline can run this and the candidate cannot: {why}."
        lost_feature = subject.finding("feature", "feature", 1, summary)
        return Ruling("regression", findings=[*_blocking([lost_feature]), *all_findings])

    in_its_log = candidate.log.findings if candidate.log and baseline.log else []
    new = [
        finding
        for finding in candidate.findings
        if finding not in in_its_log and not _baseline_has(finding, candidate, baseline)
    ]
    if in_its_log:
        new += _new_in_a_log(subject, candidate, baseline, assessor)
    new += _extra_skips(subject, baseline)
    if candidate.failure and baseline.failure and new in ([], [candidate.failure]):
        return Ruling("incomplete", CRASH_ON_BOTH, all_findings)
    if new:
        old = [finding for finding in all_findings if finding not in new]
        return Ruling("regression" if baseline.usable else "fail", findings=[*_blocking(new), *old])
    if candidate.gap:
        return Ruling("incomplete", f"Too little evidence from the candidate: {candidate.gap}.", all_findings)
    if missing := _only_the_baseline_recorded(candidate, baseline):
        return Ruling("incomplete", f"Only the baseline recorded all of {listing(missing)}.", all_findings)
    if candidate.findings:
        return Ruling("preexisting", findings=all_findings)
    return Ruling("fixed" if baseline.findings else "pass", findings=all_findings)


def _baseline_has(finding: Finding, candidate: Assessment, baseline: Assessment) -> bool:
    """Whether the baseline has the same fault, or a clearly worse one."""
    name = finding.measure
    if name in candidate.deviations and name in baseline.deviations:
        new = candidate.deviations[name]
        old = baseline.deviations[name]
        between = compare(new.observed, old.observed, candidate.bands[name], new.expected)
        return bool(baseline.findings) and is_no_worse(new, old, between)
    if name in candidate.checks and name in baseline.checks:
        return set(candidate.checks[name].broken) <= set(baseline.checks[name].broken)
    return name == "world_size" and any(other.summary == finding.summary for other in baseline.findings)


def _new_in_a_log(subject: Subject, candidate: Assessment, baseline: Assessment, assessor: Assessor) -> list[Finding]:
    """A curve that is off on both stacks is excused if the two agree on it, or the candidate's is clearly nearer."""
    assert candidate.log is not None
    assert baseline.log is not None
    old = {finding.measure: finding for finding in baseline.log.findings if finding.shape != "nan"}
    if not old or not baseline.usable:
        return list(candidate.log.findings)
    between = assessor.of_a_log(subject, candidate.reference_key, baseline.attempt)
    differing = {finding.measure for finding in between.findings}
    new = []
    for finding in candidate.log.findings:
        name = finding.measure
        agrees = name not in differing and between.gap is None
        nearer = name in candidate.log.curves and name in baseline.log.curves
        nearer = nearer and is_clearly_nearer(candidate.log.curves[name], baseline.log.curves[name])
        if name not in old or finding.shape == "nan" or not (agrees or nearer):
            new.append(finding)
    return new


def _extra_skips(subject: Subject, baseline: Assessment) -> list[Finding]:
    """The reference replays whatever fp16 steps a cell skipped, so only the baseline can show too many."""
    skipped = skipped_steps(subject.cell, subject.attempt)
    usual = skipped_steps(subject.cell, baseline.attempt)
    if baseline.attempt.status != "ok" or len(skipped) <= len(usual) + BORDERLINE_SKIPS:
        return []
    return [findings.of_extra_skips(subject, skipped, usual)]


def _only_the_baseline_recorded(candidate: Assessment, baseline: Assessment) -> list[str]:
    if baseline.attempt.status != "ok":
        return []
    if candidate.log or candidate.is_probed:
        return [name for name, points in candidate.missing.items() if points - baseline.missing.get(name, set())]
    missing = []
    for name in sorted(baseline.compared):
        missing_points = candidate.missing.get(name, set()) - baseline.missing.get(name, set())
        if name not in candidate.compared or missing_points:
            missing.append(name)
    if "world_size" in baseline.attempt.traces and "world_size" not in candidate.attempt.traces:
        missing.append("world_size")
    return missing


def _blocking(unmarked: list[Finding]) -> list[Finding]:
    return [finding.model_copy(update={"blocks": True}) for finding in findings.in_order(unmarked)]


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
