"""Lists the releases, searches them, and puts the answer together."""

from __future__ import annotations

import logging
import shlex
from dataclasses import dataclass

from packaging.version import Version

from runner.config.secrets import without_credentials
from runner.formatting import count, listing
from runner.report import files, scope
from runner.store.folder import RunFolder
from runner.store.manifest import Stack
from runner.store.upgrade import HeldBack, Upgrade
from runner.triage import releases as index
from runner.triage.trials import Trials
from runner.triage.upgrade import search
from runner.triage.upgrade.ranges import Ranges
from runner.triage.upgrade.search import Moves
from runner.triage.upgrade.set_trials import Build, NoAnswerError, SetTrials, UntestedPackagesError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """The result, and the recommended stack as it was run. That is None if there is no answer."""

    upgrade: Upgrade
    stack: Stack | None = None

    def requirements(self) -> str:
        """The text of requirements.txt: all that was installed, and the pins that the baseline already met."""
        assert self.stack is not None
        lock = self.stack.lock
        pins = {package: f"=={version}" for package, version in self.upgrade.pins.items()}
        header = f"# Qualified together, on Python {lock.python_version}.\n"
        if lock.inherited:
            header += f"# Install them over {lock.image or lock.python}, whose other packages stay as they are.\n"
        return header + lock.model_copy(update={"install": pins | lock.install}).requirements()


def find(trials: Trials, baseline: Stack, ranges: Ranges, build: Build, pre: bool, width: int) -> Answer:
    """`pre` adds pre-releases, and `width` sets are tried at once. Raises UsageError if pip cannot list them."""
    releases, out_of_range = _newer_releases(baseline, ranges, pre, trials)
    movable = [package for package in releases if releases[package]]
    set_trials = SetTrials(trials, baseline, ranges, build, movable)
    versions = {package: baseline.versions[package] for package in releases if package in baseline.versions}
    upgrade = Upgrade(baseline=versions, out_of_range=out_of_range)
    try:
        moves, held_back = _search(releases, set_trials, width)
        if not moves:
            set_trials.require_a_sound_baseline()
            _require_a_decision(held_back)
    except NoAnswerError as error:
        return Answer(upgrade.model_copy(update={"no_answer": str(error), "trials": set_trials.tried}))

    recommended = set_trials.result(moves)
    run = RunFolder(trials.home.parent / str(recommended.folder))
    manifest = run.manifest()
    verdict = files.stored_verdict(run)
    assert verdict is not None
    stack = manifest.candidates[0]
    issues = [f"No cell covers a known issue: {issue}" for issue, _ in scope.unchecked_issues(manifest, verdict, stack)]
    found = {
        "pins": {package: stack.versions[package] for package in releases if package in stack.versions},
        "install": _install_line(manifest.baseline, stack),
        "held_back": held_back,
        "passed_over": {name: releases[name][releases[name].index(moves[name]) + 1 :] for name in moves},
        "recommended": recommended,
        "scope": [*issues, *scope.not_covered(manifest, verdict)],
        "trials": set_trials.tried,
    }
    return Answer(upgrade.model_copy(update=found), stack)


def _newer_releases(
    baseline: Stack, ranges: Ranges, pre: bool, trials: Trials
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """By package, those within its range and those outside it, each with the newest first."""
    within = {}
    outside = {}
    torch_index = {**trials.frozen_pins(baseline), **ranges.fixed}.get("torch_index")
    for package in ranges.allowed:
        present = baseline.versions.get(package)
        if present is None and package not in ranges.named:
            continue
        newer = index.after(package, Version(present or "0"), pre, torch_index if package == "torch" else None)[::-1]
        within[package] = [release for release in newer if ranges.allows(package, release)]
        if excluded := [release for release in newer if release not in within[package]]:
            outside[package] = excluded
        in_range = " in its range" if excluded else ""
        _log.info(
            f"{package} {present or 'is absent, and'} has {count(len(within[package]), 'newer release')}{in_range}"
        )
    return within, outside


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


def _install_line(baseline: Stack, stack: Stack) -> str:
    """Names every package that differs from the baseline's, since pip might choose other versions than were run."""
    changed = [name for name in baseline.differences(stack) if name in stack.lock.install]
    changed.sort(key=lambda name: list(stack.named).index(name) if name in stack.named else len(stack.named))
    requirements = [without_credentials(f"{name}{stack.lock.install[name]}") for name in changed]
    return shlex.join(["pip", "install", *requirements]) if requirements else ""
