"""Lists the releases, searches them, and puts the answer together."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from runner.errors import UsageError
from runner.formatting import count, listing
from runner.report import files, scope
from runner.store.folder import RunFolder
from runner.store.manifest import Stack
from runner.store.upgrade import HeldBack, TriedSet, Upgrade
from runner.triage import releases as index
from runner.triage.trials import Trials
from runner.triage.upgrade import installing, search
from runner.triage.upgrade.ranges import Ranges
from runner.triage.upgrade.search import Moves
from runner.triage.upgrade.set_trials import Build, NoAnswerError, SetTrials, UntestedPackagesError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """The result, and the text of requirements.txt. That is None if there is no answer."""

    upgrade: Upgrade
    requirements: str | None = None


@dataclass(frozen=True)
class UpgradeSearch:
    """One `upgrade`.

    Attributes:
        trials: Runs the user's job.
        baseline: What the user has.
        ranges: What may change.
        build: Builds a candidate.
        places: Where releases are listed, besides pip's own indexes.
        pre: Whether pre-releases are tried too.
        width: How many sets are tried at once.
    """

    trials: Trials
    baseline: Stack
    ranges: Ranges
    build: Build
    places: Sequence[str]
    pre: bool
    width: int

    def run(self) -> Answer:
        """Raises UsageError if pip cannot list the releases, or a range has neither a newer one nor the present."""
        versions = self.baseline.versions
        packages = [package for package in self.ranges.allowed if package in versions or package in self.ranges.named]
        newer = {package: self._newer_releases(package) for package in packages}
        releases = {package: self._within_its_range(package, newer[package]) for package in packages}
        outside = {package: [name for name in newer[package] if name not in releases[package]] for package in packages}
        upgrade = Upgrade(
            baseline={package: versions[package] for package in packages if package in versions},
            fixed=self.ranges.fixed_as_shown(),
            out_of_range={package: names for package, names in outside.items() if names},
        )
        movable = [package for package in packages if releases[package]]
        set_trials = SetTrials(self.trials, self.baseline, self.ranges, self.build, movable)
        try:
            moves, held_back = _search(releases, set_trials, self.width)
            if not moves:
                set_trials.require_a_sound_baseline()
                _require_a_decision(held_back)
        except NoAnswerError as error:
            return Answer(upgrade.model_copy(update={"no_answer": str(error), "trials": set_trials.tried}))
        found = {
            "held_back": held_back,
            "passed_over": {name: releases[name][releases[name].index(moves[name]) + 1 :] for name in moves},
            "trials": set_trials.tried,
        }
        return self._recommend(upgrade.model_copy(update=found), set_trials.result(moves), packages)

    def _newer_releases(self, package: str) -> list[str]:
        """The newest first."""
        present = Version(self.baseline.versions.get(package, "0"))
        return index.after(package, present, self.pre or self.ranges.names_a_pre_release(package), self.places)[::-1]

    def _within_its_range(self, package: str, newer: list[str]) -> list[str]:
        within = [release for release in newer if self.ranges.allows(package, release)]
        present = self.baseline.versions.get(package)
        if not within and not (present and self.ranges.allows(package, present)):
            has = f"the baseline's {present}" if present else "the baseline, which lacks it"
            newest = f" The newest release is {newer[0]}." if newer else ""
            raise UsageError(
                f"candidate.{package} allows no release from {has} on, and upgrade never goes back.{newest} Change "
                f"the range, or say what you have with baseline.{package}=, baseline.python= or baseline.requirements=."
            )
        in_range = " in its range" if within != newer else ""
        _log.info(f"{package} {present or 'is absent, and'} has {count(len(within), 'newer release')}{in_range}")
        return within

    def _recommend(self, upgrade: Upgrade, recommended: TriedSet, packages: list[str]) -> Answer:
        """The versions are read from the set's own run."""
        run = RunFolder(self.trials.home.parent / str(recommended.folder))
        manifest = run.manifest()
        verdict = files.stored_verdict(run)
        assert verdict is not None
        stack = manifest.candidates[0]
        issues = [issue for issue, _ in scope.unchecked_issues(manifest, verdict, stack)]
        pins = {package: stack.versions[package] for package in packages if package in stack.versions}
        found = {
            "pins": pins,
            "install": installing.command(manifest, self.places),
            "recommended": recommended,
            "scope": [*(f"A known issue: {issue}" for issue in issues), *scope.not_covered(manifest, verdict)],
        }
        requirements = installing.requirements_file(manifest, self.places, pins, upgrade.condition)
        return Answer(upgrade.model_copy(update=found), requirements)


def _search(releases: dict[str, list[str]], set_trials: SetTrials, width: int) -> tuple[Moves, list[HeldBack]]:
    """Begins again without any package that no cell turns out to run."""
    untested: dict[str, str] = {}
    while True:
        searched = {package: releases[package] for package in releases if package not in untested}
        try:
            moves = search.newest_set(searched, set_trials.qualifies, width)
            break
        except UntestedPackagesError as error:
            _log.info(f"  No cell runs {listing(error.reasons)}, which must therefore stay.")
            untested |= error.reasons

    held_back = []
    for package in releases:
        for newer in search.newer_sets(releases, moves, package):
            if package in untested:
                fields = {"moves": newer, "outcome": "untested", "reason": untested[package]}
            else:
                fields = set_trials.result(newer).model_dump()
            held_back.append(HeldBack.model_validate(fields | {"package": package, "version": newer[package]}))
    return moves, held_back


def _require_a_decision(held_back: list[HeldBack]) -> None:
    """To stay is an answer only if something is known against moving."""
    outcomes = {release.outcome for release in held_back}
    if outcomes and outcomes <= {"undecided", "untested"}:
        first = min(held_back, key=lambda release: release.outcome != "undecided")
        raise NoAnswerError(f"No newer release could be judged. For {first.package} {first.version}: {first.reason}")
