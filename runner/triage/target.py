"""The finding that is chased, and whether another run shows that same one."""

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

_CHASED = (*BLOCKING, "known", "fixed")
_ENDINGS = ("crash", "hang", "feature")
_BEYOND_DOUBT = 20  # bands away, from where the step and the size of a finding no longer depend on the noise
_SAME_SIZE = 0.1  # of the logarithm of observed over expected


class NoFindingError(Exception):
    """Says why the hunt stops."""


@dataclass(frozen=True)
class Reading:
    state: Literal["shows", "clear", "unknown"]
    why: str = ""


@dataclass(frozen=True)
class TargetFinding:
    manifest: Manifest
    candidate: Stack
    judged: CellVerdict
    finding: Finding

    @property
    def cell(self) -> Cell:
        return next(cell for cell in self.manifest.plan.cells if cell.id == self.judged.id)

    @property
    def fixed(self) -> bool:
        return self.judged.outcome == "fixed"

    @property
    def timed(self) -> bool:
        return timed_runs.is_one(self.finding.attempt)

    @property
    def relative(self) -> bool:
        return bool(self.finding.relative or self.manifest.plan.command or self.manifest.plan.changed)

    def resembles(self, other: Finding) -> bool:
        """As far as can be asked of another cell."""
        ours = self.finding
        shapes = [one.shape if one.shape in ("nan", "frozen") else None for one in (ours, other)]
        kinds = [(one.signal, one.measure, one.of_reference, one.signature) for one in (ours, other)]
        return kinds[0] == kinds[1] and shapes[0] == shapes[1]

    def read(self, judged: CellVerdict) -> Reading:
        """Of the same cell on another stack, which is the last of that run."""
        side, result = list(judged.stacks.items())[-1]
        own, ours = [one for one in judged.findings if one.stack == side], self.finding
        clear_end = [one for one in self.judged.findings if one.stack != ours.stack]
        own = [one for one in own if not any(_is_usual(one, old, ours) for old in clear_end)]
        steady = self.judged.outcome != "flaky"
        if same := next((one for one in own if self.resembles(one) and (not steady or _same_size(ours, one))), None):
            return Reading("shows", same.summary)
        if result.status != "ok":
            failure = next((one.summary for one in own if one.signal in _ENDINGS), judged.reason)
            return Reading("unknown", failure)
        if ours.signal in _ENDINGS:
            return Reading("clear")
        for one in own:
            hides = one.step <= ours.step and (one.measure == ours.measure or one.shape == "nan")
            if hides or self.resembles(one) or (one.shape == "nan" and ours.signal in OF_COSTS):
                return Reading("unknown", f"It fails in another way. {one.summary}")
        if (
            judged.outcome in ("incomplete", "skipped")
            or ours.measure in result.missing
            or (self.timed and not judged.ratios)
        ):
            return Reading("unknown", judged.reason or f"Its {ours.measure} was not measured.")
        return Reading("clear")


def check(plan: Plan, pattern: str, signal: str | None) -> None:
    """Before anything is run."""
    if plan.cells:
        require_a_cell(pattern, [cell.id for cell in plan.cells], "--cell ")
    if signal and signal not in SIGNALS:
        raise UsageError(f"--signal {signal} is not a signal. {choose_from(signal, SIGNALS)}")


def choose(manifest: Manifest, verdict: Verdict, pattern: str = "*", signal: str | None = None) -> TargetFinding:
    """The groups come the worst first, and each one's cells the cheapest first."""
    ids = fnmatch.filter([cell.id for cell in verdict.cells], pattern)
    stacks = {stack.label: stack for stack in manifest.candidates}
    for group in (group for group in verdict.groups if group.outcome in _CHASED):
        for judged in (verdict.cell(group.candidate, name) for name in group.cells if name in ids):
            chased = [one for one in judged.findings if one.blocks or judged.outcome == "fixed"]
            if finding := next((one for one in chased if signal in (None, one.signal)), None):
                return TargetFinding(manifest, stacks[group.candidate], judged, finding)
    raise NoFindingError(_why_none([cell for cell in verdict.cells if cell.id in ids], signal))


def _why_none(cells: list[CellVerdict], signal: str | None) -> str:
    if alike := [cell for cell in cells if cell.outcome == "preexisting"]:
        return f"Both ends are alike: each has the same fault in {alike[0].id}. Move one of them further away."
    if undecided := [cell for cell in cells if cell.outcome == "incomplete"]:
        alike_too = "Both ends are alike. " * bool(undecided[0].findings and len(undecided[0].stacks) > 1)
        return f"There is no finding to chase, and {undecided[0].id} is undecided. {alike_too}{undecided[0].reason}"
    if any(ratio.answer == "better" for cell in cells for ratio in cell.ratios):
        return "There is no finding to chase. To find where it became faster, swap the baseline and the candidate."
    return f"There is no {signal + ' ' if signal else ''}finding to chase: both ends are alike in that."


def _is_usual(one: Finding, old: Finding, ours: Finding) -> bool:
    """Whether it is the clear end's own fault, which may be a milder one on the very same signal."""
    if (one.measure, one.shape == "nan") != (old.measure, old.shape == "nan") or one.signal in _ENDINGS:
        return False
    if one.measure != ours.measure or (one.shape == "nan") != (ours.shape == "nan"):
        return _same_size(old, one)
    if one.excess and old.excess and ours.excess and one.shape != "nan" and old.step == ours.step:
        return abs(math.log(one.excess / old.excess)) < abs(math.log(one.excess / ours.excess)) and _same_size(old, one)
    return one.step != ours.step if old.step != ours.step else one.summary == old.summary != ours.summary


def _same_size(ours: Finding, other: Finding) -> bool:
    """The data is the same, so one fault goes wrong at one step and by one amount. Two can share a signal."""
    if ours.shape == "nan" or (ours.excess or 0) < _BEYOND_DOUBT:
        return True
    if ours.step != other.step:
        return False
    ratios = [one.observed / one.expected for one in (ours, other) if one.observed and one.expected]
    if len(ratios) < 2 or min(ratios) <= 0 or ours.tensors[:1] != other.tensors[:1]:
        return True
    noise = (ours.band or 0) / abs(ours.expected or 1)
    return abs(math.log(ratios[1] / ratios[0])) <= _SAME_SIZE * abs(math.log(ratios[0])) + noise
