"""Narrows a finding down: to the changes that matter, then to a release of each, then to a commit."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from runner.config.secrets import mask_override
from runner.errors import UsageError
from runner.formatting import count, listing
from runner.plan.sides import WHOLE_STACK_KEYS
from runner.stacks import pins
from runner.stacks.pins import Pin
from runner.triage import commits, releases, search
from runner.triage.commits import Repository
from runner.triage.stack_trials import StackTrials, describe_changes
from runner.triage.target import NoFindingError, TargetFinding
from runner.triage.trials import Pins

_NON_PACKAGE_KEYS = (*WHOLE_STACK_KEYS, "torch_index", "ds_config")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Revision:
    """One version or commit of a package, or one value of another key of a stack."""

    name: str  # as it is shown
    pin: str | None  # None for what the baseline has
    commit: str = ""


@dataclass(frozen=True)
class ChangePoint:
    """The two revisions of one package between which the finding begins or ends.

    Attributes:
        package: The package, or another key of a stack, such as `env.NAME`.
        early: The older revision, whichever side it is on.
        late: The newer revision.
        begins: True if the newer revision has the finding, and False if it fixes it.
        untested: The revisions between the two that gave no answer.
        releases: The releases around the two, if they are commits.
        subject: The subject line of the newer commit.
    """

    package: str
    early: Revision
    late: Revision
    begins: bool
    untested: list[str] = field(default_factory=list)
    releases: ChangePoint | None = None
    subject: str = ""

    def swapped(self) -> ChangePoint:
        """Returns the same change with the order of its revisions corrected."""
        return replace(self, early=self.late, late=self.early, begins=not self.begins)


@dataclass
class Bisection:
    """The search for the changes between the baseline and the candidate that cause a finding.

    Attributes:
        target: The finding.
        stack_trials: Runs its cell on other stacks.
        home: The folder for clones of repositories.
        parallel_trials: How many revisions are tried at once.
        pre: Whether pre-releases are searched too.
        repo: The repository whose commits are searched, if no pin names one.
        places: Where releases are listed, besides pip's own indexes.
        notes: Remarks for the user, which `run` adds to.
    """

    target: TargetFinding
    stack_trials: StackTrials
    home: Path
    parallel_trials: int = 1
    pre: bool = False
    repo: str | None = None
    places: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)

    def run(self) -> list[ChangePoint]:
        """Returns a change point for each change that the finding needs.

        Raises NoFindingError if the two ends do not differ when repeated, and UsageError if pip cannot list releases.
        """
        ends = [("the baseline", {}), ("the candidate", self.stack_trials.changes)]
        if self.stack_trials.like_the_candidate(ends) != [False, True]:
            raise NoFindingError("Both ends are alike: when repeated, the end that looked clear is not.")
        needed = self._needed_changes(self.stack_trials.changes)
        if any(key in WHOLE_STACK_KEYS for key in needed):
            needed = self._narrow_to_packages(needed)
        return [self._locate(key, needed) for key in needed]

    def _try_changes(self, name: str, changes: Pins) -> bool | None:
        return self.stack_trials.like_the_candidate([(name, changes)])[0]

    def _needed_changes(self, changes: Pins) -> dict[str, str]:
        keys = [key for key in changes if changes[key] != self.stack_trials.baseline.get(key)]
        if not keys:
            keys = list(changes)

        def select(indices: Iterable[int]) -> dict[str, str]:
            return {keys[index]: changes[keys[index]] for index in sorted(indices)}

        def probe(index_sets: list[frozenset[int]]) -> Sequence[bool | None]:
            subsets = [select(indices) for indices in index_sets]
            return self.stack_trials.like_the_candidate([(describe_changes(subset), subset) for subset in subsets])

        return select(search.needed(len(keys), probe, self.parallel_trials))

    def _narrow_to_packages(self, needed: dict[str, str]) -> dict[str, str]:
        """Replaces a changed image, Python or requirements file with the packages in it that cause the finding.

        A vendor's builds are on no index, so if the versions cannot all be tried, the pinned public ones are.
        """
        other_changes = {key: value for key, value in needed.items() if key not in WHOLE_STACK_KEYS}

        def try_versions(versions: dict[str, str]) -> bool | None:
            return self._try_changes(f"the candidate's {count(len(versions), 'version')}", other_changes | versions)

        versions = self._versions_that_differ()
        like_candidate = try_versions(versions) if versions else False
        if like_candidate:
            return self._needed_changes(other_changes | versions)
        if like_candidate is None:
            pinned = self.target.candidate.pinned
            public = {name: version for name, version in versions.items() if name in pinned and "+" not in version}
            if public and try_versions(public):
                return self._needed_changes(other_changes | public)
            result = "could not all be tried on the baseline"
        else:
            result = "do not cause the difference on the baseline"
        whole_stack_keys = [key for key in needed if key in WHOLE_STACK_KEYS]
        self.notes.append(f"The package versions of the candidate's {listing(whole_stack_keys)} {result}.")
        return needed

    def _versions_that_differ(self) -> dict[str, str]:
        baseline = self.target.manifest.baseline.versions
        candidate = self.target.candidate.versions
        return {name: version for name, version in candidate.items() if version != baseline.get(name)}

    def _locate(self, key: str, needed: Pins) -> ChangePoint:
        """Narrows one needed change down to a release and a commit, with the other needed changes applied."""
        baseline_pin = self.stack_trials.baseline.get(key) or self.target.manifest.baseline.versions.get(key)
        change = ChangePoint(
            package=key,
            early=Revision(_display_name(key, baseline_pin), None),
            late=Revision(_display_name(key, needed[key]), needed[key]),
            begins=not self.target.fixed,
        )
        if key in _NON_PACKAGE_KEYS or key.startswith("env.") or not baseline_pin:
            return change
        other_changes = {name: value for name, value in needed.items() if name != key}
        if not self._can_search(key, other_changes):
            return change

        baseline = pins.parse(key, baseline_pin, "candidate")
        candidate = pins.parse(key, needed[key], "candidate")
        if baseline.kind == "version" and candidate.kind == "version":
            change = self._search_releases(change, other_changes, Version(baseline.value), Version(candidate.value))
        source = commits.source_of(baseline) or commits.source_of(candidate) or self.repo
        if source:
            try:
                return self._search_commits(change, other_changes, Repository(source, self.home), baseline_pin)
            except UsageError as error:  # what is known so far is worth keeping
                self.notes.append(f"The commits of {key} were not searched. {error}")
        return change

    def _can_search(self, key: str, other_changes: Pins) -> bool:
        """A search needs one end that is like the baseline: the other changes, without that of `key`."""
        if not other_changes:
            return True
        name = describe_changes(other_changes)
        like_candidate = self._try_changes(name, other_changes)
        if like_candidate is False:
            return True
        problem = "cannot be tried" if like_candidate is None else "causes the difference too"
        self.notes.append(f"{name} {problem} without the change of {key}, so {key} is not narrowed down.")
        return False

    def _search_releases(
        self, change: ChangePoint, other_changes: Pins, baseline: Version, candidate: Version
    ) -> ChangePoint:
        if baseline >= candidate:
            change = change.swapped()
        low, high = sorted((baseline, candidate))
        names = releases.between(change.package, low, high, self.pre, self.places)
        _log.info(
            f"{count(len(names), 'release')} of {change.package} between {change.early.name} and {change.late.name}"
        )
        return self._search(change, other_changes, [Revision(name, name) for name in names])

    def _search_commits(
        self, change: ChangePoint, other_changes: Pins, repository: Repository, baseline_pin: str
    ) -> ChangePoint:
        change, history = _commit_range(change, repository, baseline_pin)
        while True:
            ends = (change.early.commit, change.late.commit)
            revisions = [Revision(commit, repository.pin(commit), commit) for commit in history if commit not in ends]
            _log.info(f"{count(len(revisions), 'commit')} to search")
            change = self._search(change, other_changes, revisions)

            # If the change is a merge, go on among the commits that it brought in.
            parents = repository.parents(change.late.commit) if change.late.commit else []
            is_merge = len(parents) == 2 and parents[0] == change.early.commit
            if change.untested or not is_merge or history[-1] == parents[1]:
                break
            history = repository.first_parent_history(*parents)

        both_are_commits = bool(change.early.commit and change.late.commit)
        if not change.untested and not both_are_commits:
            other = change.early if change.late.commit else change.late
            self.notes.append(f"No commit is to blame: {other.name} differs from the commit that it is based on.")
        if change.untested and both_are_commits:  # add what any merge among them brought in
            change = replace(change, untested=repository.all_between(change.early.commit, change.late.commit))
        return replace(change, subject=repository.subject(change.late.commit) if change.late.commit else "")

    def _search(self, change: ChangePoint, other_changes: Pins, between: list[Revision]) -> ChangePoint:
        revisions = [change.early, *between, change.late]
        late_is_like_candidate = change.begins != self.target.fixed

        def probe(indices: list[int]) -> list[bool | None]:
            stacks = []
            for index in indices:
                revision = revisions[index]
                name = f"{change.package} {_short_name(revision)}"
                stacks.append((name, {**other_changes, change.package: revision.pin or ""}))
            results = self.stack_trials.like_the_candidate(stacks)
            return [None if result is None else result == late_is_like_candidate for result in results]

        boundary = search.boundary(len(revisions), probe, self.parallel_trials)
        if boundary.reverts is not None:
            state = "is gone" if change.begins else "is back"
            self.notes.append(
                f"The finding comes and goes: it {state} at {change.package} {revisions[boundary.reverts].name}, "
                "so it changes again after that. This is the first change that was seen."
            )
        untested = [revision.name for revision in revisions[boundary.before + 1 : boundary.after]]
        return replace(change, early=revisions[boundary.before], late=revisions[boundary.after], untested=untested)


def _commit_range(change: ChangePoint, repository: Repository, baseline_pin: str) -> tuple[ChangePoint, list[str]]:
    """Returns the change with its ends in the order of the repository's history, and the commits from end to end."""

    def pin_of(revision: Revision) -> Pin:
        return pins.parse(change.package, revision.pin or baseline_pin, "candidate")

    def as_commit(revision: Revision) -> Revision:
        """A release or a work tree may differ from its commit, and so stays a separate revision."""
        commit = repository.commit_of(pin_of(revision))
        return Revision(commit, revision.pin, commit) if pin_of(revision).kind == "url" else revision

    early_commit = repository.commit_of(pin_of(change.early))
    late_commit = repository.commit_of(pin_of(change.late))
    both_are_releases = pin_of(change.early).kind == "version" and pin_of(change.late).kind == "version"
    if not both_are_releases:  # releases are in order already
        # A work tree is newer than the commit that it has checked out.
        early_is_its_work_tree = early_commit == late_commit and pin_of(change.early).kind == "local"
        if not repository.is_before(early_commit, late_commit) or early_is_its_work_tree:
            change = change.swapped()
            early_commit, late_commit = late_commit, early_commit
    ordered = replace(
        change,
        early=as_commit(change.early),
        late=as_commit(change.late),
        releases=change if both_are_releases else None,
    )
    return ordered, repository.first_parent_history(early_commit, late_commit)


def _display_name(key: str, pin: str | None) -> str:
    return mask_override(f"candidate.{key}", pin) if pin else "absent"


def _short_name(revision: Revision) -> str:
    return revision.commit[:10] if revision.commit else revision.name
