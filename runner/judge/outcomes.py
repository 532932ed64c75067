"""The three comparisons that give a cell its outcome: each stack against its own reference, the two references
against each other, and the candidate against the baseline."""

from __future__ import annotations

from dataclasses import dataclass, field

from runner.formatting import listing
from runner.judge import findings
from runner.judge.assess import Assessment, Assessor
from runner.judge.deviation import compare, is_no_worse
from runner.judge.findings import Subject
from runner.judge.references import is_sound, skipped_steps
from runner.judge.verdict import Finding, Outcome
from runner.plan.cells import Cell

CRASH_ON_BOTH = "It crashes or hangs on both stacks, and no known issue explains that."
_BORDERLINE_SKIPS = 2  # one more halving of the loss scale, with DeepSpeed's hysteresis


@dataclass(frozen=True)
class CellAttempts:
    """Every attempt at one cell on one stack."""

    assessments: list[Assessment]

    @property
    def wrong(self) -> Assessment | None:
        wrong = [one for one in self.assessments if one.findings]
        return min(wrong, key=lambda one: one.attempt.status == "lost", default=None)

    @property
    def right(self) -> Assessment | None:
        return next((one for one in self.assessments if one.right and not self._has_lost_a_wrong_one), None)

    @property
    def _has_lost_a_wrong_one(self) -> bool:
        """A damaged attempt says that it failed, or a confirmation has nothing left to confirm."""
        attempts = [one.attempt for one in self.assessments]
        first_kept = next((at for at, one in enumerate(attempts) if one.status != "lost"), len(attempts))
        orphaned = any(one.confirms for one in attempts[: first_kept + 1])
        return (orphaned or any(one.had_failed for one in attempts)) and not self.wrong

    @property
    def representative(self) -> Assessment | None:
        """A retry never erases a wrong attempt."""
        return self.wrong or self.right or (self.assessments[-1] if self.assessments else None)

    @property
    def findings(self) -> list[Finding]:
        return self.wrong.findings if self.wrong else []

    @property
    def unsupported(self) -> str | None:
        representative = self.representative
        return (
            representative.attempt.summary
            if representative and representative.attempt.status == "unsupported"
            else None
        )

    @property
    def gap(self) -> str:
        if self._has_lost_a_wrong_one:
            return "an attempt went wrong, and its records are damaged; restore them, or use another out="
        return (self.representative.gap if self.representative else None) or "it has not run"


@dataclass(frozen=True)
class Ruling:
    outcome: Outcome
    reason: str = ""
    findings: list[Finding] = field(default_factory=list)


def rule_alone(only: CellAttempts) -> Ruling:
    if only.unsupported:
        return Ruling("skipped", _sentence(only.unsupported))
    if only.wrong:
        return Ruling("flaky" if only.right else "fail", findings=_blocking(only.findings))
    return Ruling("pass") if only.right else Ruling("incomplete", f"No evidence: {only.gap}.")


def rule(cell: Cell, baseline: CellAttempts, candidate: CellAttempts, assessor: Assessor) -> Ruling:
    between = _between_references(cell, candidate, assessor)
    ruling = _rule_on_cells(cell, baseline, candidate)
    if between and between.findings:
        if ruling.outcome != "skipped":
            return Ruling("regression", findings=[*_blocking(between.findings), *ruling.findings])
    elif between and between.gap and ruling.outcome in ("pass", "fixed", "preexisting"):
        reason = f"The stacks' references cannot be compared: {between.gap}."
        return Ruling("incomplete", reason, ruling.findings)
    return ruling


def _between_references(cell: Cell, candidate: CellAttempts, assessor: Assessor) -> Assessment | None:
    if candidate.representative is None or assessor.references.is_the_control(cell):
        return None
    target = candidate.representative.target
    ours = assessor.references.reference(candidate.representative.attempt.stack, target)
    theirs = assessor.references.reference("baseline", target)
    if ours is None or theirs is None:
        return Assessment(candidate.representative.attempt, target, gap="one did not finish")
    return assessor.of_reference(cell, target, ours, theirs) if is_sound(theirs) else None


def _rule_on_cells(cell: Cell, baseline: CellAttempts, candidate: CellAttempts) -> Ruling:
    seen = [*candidate.findings, *baseline.findings]
    if baseline.unsupported:
        return rule_alone(candidate)
    if not (candidate.wrong or candidate.right or candidate.unsupported):
        return Ruling("incomplete", f"No evidence from the candidate: {candidate.gap}.", seen)
    if candidate.wrong and candidate.right:
        return Ruling("flaky", findings=[*_blocking(candidate.findings), *baseline.findings])
    theirs, ours = baseline.wrong or baseline.right, candidate.representative
    assert ours is not None
    if theirs is None and candidate.wrong:
        theirs = next((one for one in baseline.assessments if one.nearly_right and one.attempt.status == "ok"), None)
    if theirs is None:
        return Ruling("incomplete", f"No evidence from the baseline: {baseline.gap}.", seen)

    subject = Subject(ours.attempt, cell, "the baseline")
    if candidate.unsupported:
        if theirs.failure:
            return Ruling("skipped", _sentence(candidate.unsupported), seen)
        summary = f"The baseline can run this and the candidate cannot: {candidate.unsupported}."
        return Ruling("regression", findings=[*_blocking([subject.finding("feature", "feature", 1, summary)]), *seen])

    new = [finding for finding in ours.findings if not _is_old(finding, ours, theirs)]
    new += _extra_skips(subject, theirs)
    if ours.failure and theirs.failure and new in ([], [ours.failure]):
        return Ruling("incomplete", CRASH_ON_BOTH, seen)
    if new:
        old = [finding for finding in seen if finding not in new]
        return Ruling("regression" if theirs.usable else "fail", findings=[*_blocking(new), *old])
    if ours.gap:
        return Ruling("incomplete", f"Too little evidence from the candidate: {ours.gap}.", seen)
    if lost := _only_the_baseline_has(ours, theirs):
        return Ruling("incomplete", f"Only the baseline recorded all of {listing(lost)}.", seen)
    return Ruling("preexisting" if ours.findings else "fixed" if theirs.findings else "pass", findings=seen)


def _is_old(finding: Finding, ours: Assessment, theirs: Assessment) -> bool:
    """Whether the baseline has the same fault, or a clearly worse one."""
    name = finding.measure
    if name in ours.deviations and name in theirs.deviations:
        candidate, baseline = ours.deviations[name], theirs.deviations[name]
        between = compare(candidate.observed, baseline.observed, ours.bands[name], candidate.expected)
        return bool(theirs.findings) and is_no_worse(candidate, baseline, between)
    if name in ours.checks and name in theirs.checks:
        return set(ours.checks[name].broken) <= set(theirs.checks[name].broken)
    return name == "world_size" and any(other.summary == finding.summary for other in theirs.findings)


def _extra_skips(subject: Subject, theirs: Assessment) -> list[Finding]:
    """The reference replays whatever a cell skipped, so only the baseline can show that it skipped too much."""
    skipped, usual = skipped_steps(subject.cell, subject.attempt), skipped_steps(subject.cell, theirs.attempt)
    if theirs.attempt.status != "ok" or len(skipped) <= len(usual) + _BORDERLINE_SKIPS:
        return []
    summary = f"It skipped {len(skipped)} fp16 updates as overflows, where the baseline skipped {len(usual)}."
    return [subject.finding("applied", "applied", min(set(skipped) - set(usual)), summary)]


def _only_the_baseline_has(ours: Assessment, theirs: Assessment) -> list[str]:
    if theirs.attempt.status != "ok":
        return []
    lost = [
        name
        for name in sorted(theirs.compared)
        if name not in ours.compared or ours.missing.get(name, set()) - theirs.missing.get(name, set())
    ]
    return lost + ["world_size"] * ("world_size" in set(theirs.attempt.traces) - set(ours.attempt.traces))


def _blocking(found: list[Finding]) -> list[Finding]:
    return [finding.model_copy(update={"blocks": True}) for finding in findings.in_order(found)]


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
