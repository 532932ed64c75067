"""Runs the user's job on sets of versions, and remembers how each went."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Sequence

from runner.errors import UsageError
from runner.formatting import listing
from runner.judge.verdict import Verdict
from runner.report import scope, wording
from runner.report.wording import GroupSummary
from runner.scheduler.pending import UNUSABLE
from runner.stacks import prepare
from runner.stacks.installer import NetworkError
from runner.store.manifest import Manifest, Stack
from runner.store.upgrade import SetOutcome, TriedSet
from runner.triage.trials import UNCHANGED, Pins, Trial, Trials, path_list
from runner.triage.upgrade.ranges import Ranges
from runner.triage.upgrade.search import Moves

Build = Callable[[Pins], Stack]  # from a candidate's keys. Raises UsageError if they do not install
_FEW_CELLS = 6  # with more, a set is first tried on the cells in which others have failed
_MOST_CELLS_TRIED_FIRST = 3
_LONGEST_ERROR = 300
_log = logging.getLogger(__name__)


class NoAnswerError(Exception):
    """The search cannot go on. The message says why, and what to do."""


class UntestedPackagesError(Exception):
    """No cell runs some packages, so no release of theirs can qualify."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons  # by package


class SetTrials:
    """Tries sets that are the baseline with some packages moved."""

    def __init__(self, trials: Trials, baseline: Stack, ranges: Ranges, build: Build, movable: Sequence[str]) -> None:
        self._trials = trials
        self._baseline = baseline
        self._ranges = ranges
        self._build = build
        self._movable = movable
        self._tried: dict[str, TriedSet] = {}
        self._failing_cells: list[str] = []  # the latest first
        self._diagnoses: dict[str, str] = {}  # by the summary of a finding, the reason to give when it comes again

    @property
    def tried(self) -> list[TriedSet]:
        """In the order in which they were tried."""
        return list(self._tried.values())

    def qualifies(self, sets: list[Moves]) -> list[bool]:
        """Raises NoAnswerError, UntestedPackagesError, or UsageError if the run itself is refused."""
        new = [moves for moves in sets if _name(moves) not in self._tried]
        if new:
            _log.info(f"Trying with {'; '.join(map(_name, new))}")
        new = [moves for moves in new if self._installs(moves)]
        if self._failing_cells and len(self._trials.request.plan.runnable()) > _FEW_CELLS:
            new = self._those_that_pass_the_failing_cells(new)
        for moves, trial in zip(new, self._run(new, self._trials.request.settings.cells), strict=True):
            self._record(self._outcome(moves, trial))
        if any(moves and self._tried[_name(moves)].outcome == "undecided" for moves in new):
            self.require_a_sound_baseline()
        return [self._tried[_name(moves)].outcome == "qualified" for moves in sets]

    def result(self, moves: Moves) -> TriedSet:
        """How that set went. It is run if it has not been."""
        self.qualifies([moves])
        return self._tried[_name(moves)]

    def require_a_sound_baseline(self) -> None:
        """A job that cannot qualify even the versions that it has says nothing of any others."""
        staying = self.result({})
        if staying.outcome != "qualified":
            where = f" Its run is in {self._trials.home.parent / staying.folder}." if staying.folder else ""
            problem = "Your present versions do not qualify against themselves."
            if self._ranges.fixed:
                keys = listing(f"candidate.{key}" for key in self._ranges.fixed)
                problem = f"No set qualifies with your {keys}, which fails with no package moved too."
            raise NoAnswerError(f"{problem} {staying.reason}{where}")

    def _installs(self, moves: Moves) -> bool:
        """pip must be able to install the answer, so no requirement may be overridden, and nothing else may move."""
        try:
            stack = self._build(self._candidate(moves))
        except NetworkError as error:
            raise NoAnswerError(str(error)) from None
        except UsageError as error:
            if not moves:
                raise
            problems = [" ".join(str(error).split())[:_LONGEST_ERROR]]
        else:
            problems = prepare.new_conflicts(self._baseline, stack) if moves else []
            for package in dict.fromkeys([*self._ranges.allowed, "torch"]):
                before = self._baseline.versions.get(package)
                if package not in moves | self._ranges.fixed and before and stack.versions.get(package) != before:
                    problems.append(f"It needs {package} to move too, as to {stack.versions.get(package)}.")
        if problems:
            self._record(TriedSet(moves=moves, outcome="does not install", reason=problems[0]))
        return not problems

    def _those_that_pass_the_failing_cells(self, sets: list[Moves]) -> list[Moves]:
        cells = self._failing_cells[:_MOST_CELLS_TRIED_FIRST]
        for moves, trial in zip(sets, self._run(sets, cells), strict=True):
            if trial.verdict and trial.verdict.qualified is False:
                self._record(self._failure(moves, trial, cells))
        return [moves for moves in sets if _name(moves) not in self._tried]

    def _run(self, sets: list[Moves], cells: Sequence[str], *options: str) -> list[Trial]:
        """Each has the cells of every package that can move, or a fault would be blamed on the one that adds them."""
        settings = self._trials.request.settings
        overrides = [f"also_test={json.dumps([*settings.also_test, *self._movable])}"]
        if cells:
            overrides.append(f"cells={path_list(cells)}")
        baseline = self._trials.frozen_pins(self._baseline)
        commands = [
            (_name(moves), self._trials.arguments_for(baseline, self._candidate(moves), *overrides)) for moves in sets
        ]
        return self._trials.run(commands, f"waivers={settings.waivers or 'null'}", *options)

    def _candidate(self, moves: Moves) -> Pins:
        in_order = {package: moves[package] for package in self._ranges.allowed if package in moves}
        return in_order | self._ranges.fixed or UNCHANGED

    def _outcome(self, moves: Moves, trial: Trial) -> TriedSet:
        verdict = trial.verdict
        if verdict is None and moves and f"candidate {UNUSABLE}" in trial.problem:
            return TriedSet(moves=moves, outcome="not qualified", reason=trial.problem)
        if verdict is None and trial.was_refused:
            raise UsageError(trial.problem)
        if verdict is None:
            raise NoAnswerError(f"The run with {_name(moves)} did not finish. {trial.problem}")
        if verdict.qualified is False:
            return self._failure(moves, trial, self._trials.request.settings.cells)
        if verdict.qualified:
            reservations = wording.reservations(verdict)
            return self._of_a_run(moves, trial, "qualified", f"It qualifies{reservations}." if reservations else "")
        gaps = scope.untested(verdict, trial.run.manifest().candidates[0])
        if unused := {gap.name: gap.reason for gap in gaps if gap.name in moves}:
            raise UntestedPackagesError(unused)
        reasons = [f"In {cell.id}: {cell.reason}" for cell in verdict.cells if cell.outcome == "incomplete"]
        reasons += [f"{gap.name} was not tested. {gap.reason}" for gap in gaps]
        return self._of_a_run(moves, trial, "undecided", next(iter(reasons), "No cell gave evidence."))

    def _failure(self, moves: Moves, trial: Trial, cells: Sequence[str]) -> TriedSet:
        """A finding that is new to the search, and is no known issue, is diagnosed. That takes further runs."""
        assert trial.verdict is not None
        worst = _worst_group(trial.run.manifest(), trial.verdict)
        cell = worst.example
        assert cell.lead is not None
        self._failing_cells = list(dict.fromkeys([cell.id, *self._failing_cells]))
        reason = cell.lead.summary
        if cell.lead.explanations:
            reason = wording.issue_with_label(cell.lead.explanations[0])
        elif reason in self._diagnoses:
            reason = self._diagnoses[reason]
        elif self._trials.request.settings.diagnose:
            (again,) = self._run([moves], cells, "diagnose=true")
            diagnosis = _worst_group(again.run.manifest(), again.verdict).diagnosis if again.verdict else []
            if diagnosis:
                self._diagnoses[reason] = f"The finding is the same as with {_name(moves)}, where: {diagnosis[0]}"
                reason = diagnosis[0]
            else:
                self._diagnoses[reason] = reason
        return self._of_a_run(moves, trial, "not qualified", f"In {cell.id}: {reason}")

    def _of_a_run(self, moves: Moves, trial: Trial, outcome: SetOutcome, reason: str) -> TriedSet:
        assert trial.verdict is not None
        cells: dict[str, str] = {cell.id: cell.outcome for cell in trial.verdict.cells}
        folder = trial.run.path.relative_to(self._trials.home.parent).as_posix()
        return TriedSet(moves=moves, outcome=outcome, reason=reason, cells=cells, folder=folder)

    def _record(self, tried: TriedSet) -> None:
        self._tried[_name(tried.moves)] = tried
        _log.info(f"  {_name(tried.moves)}: {tried.outcome}. {tried.reason}".rstrip())


def _worst_group(manifest: Manifest, verdict: Verdict) -> GroupSummary:
    return wording.group_summaries(verdict, manifest.candidates[0])[0]


def _name(moves: Moves) -> str:
    return " ".join(f"{package}={moves[package]}" for package in sorted(moves)) or "no package moved"
