"""Chooses the finding that `bisect` or `minimize` works on, and recognises it in other runs."""

from __future__ import annotations

import fnmatch
import math
from dataclasses import dataclass
from typing import Literal

from runner.errors import UsageError, choose_from, require_a_cell
from runner.judge import timed_runs
from runner.judge.measures import OF_COSTS, SIGNALS
from runner.judge.verdict import BLOCKING, CellVerdict, Finding, Verdict
from runner.plan.cells import Cell, Plan
from runner.store.manifest import Manifest, Stack

_TARGET_OUTCOMES = (*BLOCKING, "known", "fixed")
_FATAL_SIGNALS = ("crash", "hang", "feature")
_MIN_STABLE_EXCESS = 20  # in bands. From here on, a finding's step and size no longer depend on the noise
_SIZE_TOLERANCE = 0.1  # a share of log(observed / expected)


class NoFindingError(Exception):
    """Triage cannot go on. The message tells the user why."""


@dataclass(frozen=True)
class Observation:
    """Whether one run shows the target finding, is clear of it, or cannot tell."""

    state: Literal["shows", "clear", "unknown"]
    why: str = ""


@dataclass(frozen=True)
class TargetFinding:
    """The finding that triage works on, with the run, the candidate and the cell that it came from."""

    manifest: Manifest
    candidate: Stack
    cell_verdict: CellVerdict
    finding: Finding

    @property
    def cell(self) -> Cell:
        """The planned cell that has the finding."""
        return next(cell for cell in self.manifest.plan.cells if cell.id == self.cell_verdict.id)

    @property
    def fixed(self) -> bool:
        """Whether the baseline has the finding, and the candidate fixes it."""
        return self.cell_verdict.outcome == "fixed"

    @property
    def timed(self) -> bool:
        """Whether the finding comes from a timed run."""
        return timed_runs.is_timed_run(self.finding.attempt)

    @property
    def needs_baseline(self) -> bool:
        """Whether the finding shows only in a comparison with the baseline, so that each trial must run that too."""
        return bool(self.finding.relative or not self.manifest.plan.is_built_in or self.manifest.plan.changed)

    def resembles(self, other: Finding) -> bool:
        """Tells whether a finding is of the same kind. Its step and size may differ, as they do in another cell."""
        return _kind(self.finding) == _kind(other)

    def observe(self, cell_verdict: CellVerdict) -> Observation:
        """Looks for the finding in a verdict on the same cell, on the last stack of another run."""
        side, result = list(cell_verdict.stacks.items())[-1]
        findings = [
            finding for finding in cell_verdict.findings if finding.stack == side and not self._good_end_has(finding)
        ]
        for finding in findings:
            if self._is_same(finding):
                return Observation("shows", finding.summary)
        if result.status != "ok":
            failures = [finding.summary for finding in findings if finding.signal in _FATAL_SIGNALS]
            return Observation("unknown", failures[0] if failures else cell_verdict.reason)
        if self.finding.signal in _FATAL_SIGNALS:
            return Observation("clear")
        for finding in findings:
            if self._may_be_hidden_by(finding):
                return Observation("unknown", f"It fails in another way. {finding.summary}")
        was_not_measured = (
            cell_verdict.outcome in ("incomplete", "skipped")
            or self.finding.measure in result.missing
            or (self.timed and not cell_verdict.ratios)
        )
        if was_not_measured:
            return Observation("unknown", cell_verdict.reason or f"Its {self.finding.measure} was not measured.")
        return Observation("clear")

    def _good_end_has(self, finding: Finding) -> bool:
        good_end = [other for other in self.cell_verdict.findings if other.stack != self.finding.stack]
        return any(_matches_good_end(finding, good, self.finding) for good in good_end)

    def _is_same(self, finding: Finding) -> bool:
        if not self.resembles(finding):
            return False
        return self.cell_verdict.outcome == "flaky" or _same_size(self.finding, finding)

    def _may_be_hidden_by(self, other: Finding) -> bool:
        if self.resembles(other):
            return True
        if _is_nan(other) and self.finding.signal in OF_COSTS:
            return True
        return other.step <= self.finding.step and (other.measure == self.finding.measure or _is_nan(other))


def check_selection(plan: Plan, pattern: str, signal: str | None) -> None:
    """Raises UsageError for a --cell or a --signal that cannot match, before anything is run."""
    if plan.cells:
        require_a_cell(pattern, [cell.id for cell in plan.cells], "--cell ")
    if signal and signal not in SIGNALS:
        raise UsageError(f"--signal {signal} is not a signal. {choose_from(signal, SIGNALS)}")


def choose(manifest: Manifest, verdict: Verdict, pattern: str = "*", signal: str | None = None) -> TargetFinding:
    """Chooses the first finding in the cheapest cell of the worst group. Raises NoFindingError if there is none.

    Only cells that match `pattern` count, and only findings on `signal` if that is given.
    """
    ids = fnmatch.filter([cell.id for cell in verdict.cells], pattern)
    candidates = {stack.label: stack for stack in manifest.candidates}
    for group in verdict.groups:  # the judge sorts the groups, and the cells in each
        if group.outcome not in _TARGET_OUTCOMES:
            continue
        for cell_id in group.cells:
            if cell_id not in ids:
                continue
            cell_verdict = verdict.cell(group.candidate, cell_id)
            if finding := _first_finding(cell_verdict, signal):
                return TargetFinding(manifest, candidates[group.candidate], cell_verdict, finding)
    raise NoFindingError(_why_no_finding([cell for cell in verdict.cells if cell.id in ids], signal))


def _first_finding(cell_verdict: CellVerdict, signal: str | None) -> Finding | None:
    for finding in cell_verdict.findings:
        is_relevant = finding.blocks or cell_verdict.outcome == "fixed"
        if is_relevant and (signal is None or finding.signal == signal):
            return finding
    return None


def _why_no_finding(cells: list[CellVerdict], signal: str | None) -> str:
    for cell in cells:
        if cell.outcome == "preexisting":
            return f"Both ends are alike: each has the same fault in {cell.id}. Move one of them further away."
    for cell in cells:
        if cell.outcome == "incomplete":
            alike = "Both ends are alike. " if cell.findings and len(cell.stacks) > 1 else ""
            return f"There is no finding to investigate, and {cell.id} is undecided. {alike}{cell.reason}"
    if any(ratio.answer == "better" for cell in cells for ratio in cell.ratios):
        return (
            "There is no finding to investigate. To find where it became faster, swap the baseline and the candidate."
        )
    kind = f"{signal} finding" if signal else "finding"
    return f"There is no {kind} to investigate: both ends are alike in that."


def _kind(finding: Finding) -> tuple[object, ...]:
    shape = finding.shape if finding.shape in ("nan", "frozen") else None
    return finding.signal, finding.measure, finding.of_reference, finding.signature, shape


def _is_nan(finding: Finding) -> bool:
    return finding.shape == "nan"


def _same_symptom(first: Finding, second: Finding) -> bool:
    return first.measure == second.measure and _is_nan(first) == _is_nan(second)


def _matches_good_end(finding: Finding, good: Finding, target: Finding) -> bool:
    """Tells whether a trial's finding is the good end's own fault, which may be a milder one on the target's signal."""
    if not _same_symptom(finding, good) or finding.signal in _FATAL_SIGNALS:
        return False
    if not _same_symptom(finding, target):
        return _same_size(good, finding)
    if good.step != target.step:
        return finding.step != target.step
    if finding.excess and good.excess and target.excess and not _is_nan(finding):
        distance_to_good = abs(math.log(finding.excess / good.excess))
        distance_to_target = abs(math.log(finding.excess / target.excess))
        return distance_to_good < distance_to_target and _same_size(good, finding)
    return finding.summary == good.summary and good.summary != target.summary


def _same_size(known: Finding, other: Finding) -> bool:
    """Tells apart two faults on one signal. The data is the same, so one fault keeps its step and its size.

    Returns True where the sizes cannot be compared.
    """
    if _is_nan(known) or (known.excess or 0) < _MIN_STABLE_EXCESS:
        return True
    if known.step != other.step:
        return False
    if not (known.observed and known.expected and other.observed and other.expected):
        return True
    known_ratio = known.observed / known.expected
    other_ratio = other.observed / other.expected
    if min(known_ratio, other_ratio) <= 0 or known.tensors[:1] != other.tensors[:1]:
        return True
    noise = (known.band or 0) / abs(known.expected)
    return abs(math.log(other_ratio / known_ratio)) <= _SIZE_TOLERANCE * abs(math.log(known_ratio)) + noise
