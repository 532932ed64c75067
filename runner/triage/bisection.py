"""Narrows a finding down: to the changes that matter, then to a release of each, then to a commit."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from runner.config.secrets import fit_to_show
from runner.errors import UsageError
from runner.formatting import count, listing
from runner.stacks import pins
from runner.stacks.pins import Pin
from runner.triage import commits, releases, search
from runner.triage.commits import Repository
from runner.triage.stack_trials import StackTrials, name_of
from runner.triage.target import NoFindingError, TargetFinding
from runner.triage.trials import Pins

_WHOLE_STACKS = ("image", "python", "requirements")
_NO_PACKAGES = (*_WHOLE_STACKS, "torch_index", "ds_config")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Revision:
    name: str  # a version or a commit
    value: str | None  # its pin; none for what the baseline has
    commit: str = ""


@dataclass(frozen=True)
class Edge:
    """Where one package changes the finding. `early` is the older, whichever side it is on."""

    package: str
    early: Revision
    late: Revision
    begins: bool  # the finding is on the later one
    untested: list[str] = field(default_factory=list)  # between the two
    within: Edge | None = None  # the releases, where these are commits
    subject: str = ""


@dataclass
class Bisection:
    target: TargetFinding
    stack_trials: StackTrials
    home: Path
    width: int = 1
    pre: bool = False
    repo: str | None = None
    notes: list[str] = field(default_factory=list)

    def run(self) -> list[Edge]:
        """One for each change that is needed."""
        ends = [("the baseline", {}), ("the candidate", self.stack_trials.changes)]
        if self.stack_trials.like_the_candidate(ends) != [False, True]:
            raise NoFindingError("Both ends are alike: when repeated, the end that looked clear is not.")
        needed = self._needed(self.stack_trials.changes)
        if whole := [key for key in needed if key in _WHOLE_STACKS]:
            needed = self._inside(whole, needed)
        return [self._locate(key, needed) for key in needed]

    def _inside(self, whole: list[str], needed: dict[str, str]) -> dict[str, str]:
        """Is it one of the packages in an image or a requirements file? A vendor's builds are on no index."""
        others, every = {key: needed[key] for key in needed if key not in whole}, self._versions_that_differ()
        public = {name: one for name, one in every.items() if name in self.target.candidate.pinned and "+" not in one}
        like: bool | None = False
        for versions in filter(None, (every, public)):
            (like,) = self.stack_trials.like_the_candidate(
                [(f"the candidate's {count(len(versions), 'version')}", others | versions)]
            )
            if like:
                return self._needed(others | versions)
            if like is False and versions is every:
                break
            like = None
        found = "could not all be tried on the baseline" if like is None else "do not do it on the baseline"
        self.notes.append(f"The package versions of the candidate's {listing(whole)} {found}.")
        return needed

    def _needed(self, changes: Pins) -> dict[str, str]:
        keys = [key for key in changes if changes[key] != self.stack_trials.baseline.get(key)] or list(changes)

        def probe(sets: list[frozenset[int]]) -> Sequence[bool | None]:
            points = [{keys[at]: changes[keys[at]] for at in sorted(chosen)} for chosen in sets]
            return self.stack_trials.like_the_candidate([(name_of(point), point) for point in points])

        return {keys[at]: changes[keys[at]] for at in search.needed(len(keys), probe, self.width)}

    def _versions_that_differ(self) -> dict[str, str]:
        ours, theirs = self.target.candidate.versions, self.target.manifest.baseline.versions
        return {name: version for name, version in ours.items() if version != theirs.get(name)}

    def _locate(self, key: str, needed: Pins) -> Edge:
        held = {other: value for other, value in needed.items() if other != key}
        given = self.stack_trials.baseline.get(key) or self.target.manifest.baseline.versions.get(key)
        shown = [fit_to_show(f"candidate.{key}", value) if value else "absent" for value in (given, needed[key])]
        edge = Edge(key, Revision(shown[0], None), Revision(shown[1], needed[key]), begins=not self.target.fixed)
        if key in _NO_PACKAGES or key.startswith("env.") or not given:
            return edge
        if held and (alone := self.stack_trials.like_the_candidate([(name_of(held), held)])[0]) is not False:
            why = "cannot be tried" if alone is None else "does it too"
            self.notes.append(f"{name_of(held)} {why} without the change of {key}, which is so not narrowed down.")
            return edge
        ends = [pins.parse(key, value, "candidate") for value in (given, needed[key])]
        if all(end.kind == "version" for end in ends):
            edge = self._among_releases(edge, held, *(Version(end.value) for end in ends))
        if source := next(filter(None, map(commits.source_of, ends)), None) or self.repo:
            try:
                return self._among_commits(edge, held, Repository(source, self.home), given)
            except UsageError as error:  # what is known so far is worth keeping
                self.notes.append(f"The commits of {key} were not searched. {error}")
        return edge

    def _among_releases(self, edge: Edge, held: Pins, before: Version, after: Version) -> Edge:
        edge = edge if before < after else _reversed(edge)
        index = {**self.stack_trials.baseline, **held}.get("torch_index") if edge.package == "torch" else None
        names = releases.between(edge.package, min(before, after), max(before, after), self.pre, index)
        _log.info(f"{count(len(names), 'release')} of {edge.package} between {edge.early.name} and {edge.late.name}")
        return self._search(edge, held, [Revision(name, name) for name in names])

    def _among_commits(self, edge: Edge, held: Pins, repository: Repository, given: str) -> Edge:
        def as_a_pin(point: Revision) -> Pin:
            return pins.parse(edge.package, point.value or given, "candidate")

        def with_its_commit(point: Revision) -> Revision:
            """A release or a work tree may differ from its commit, and so stays a point of its own."""
            commit = repository.commit_of(as_a_pin(point))
            return Revision(commit, point.value, commit) if as_a_pin(point).kind == "url" else point

        of_releases = all(as_a_pin(point).kind == "version" for point in (edge.early, edge.late))
        early, late = (repository.commit_of(as_a_pin(point)) for point in (edge.early, edge.late))
        if not of_releases and not (
            repository.is_before(early, late) and (early != late or as_a_pin(edge.early).kind != "local")
        ):
            edge, early, late = _reversed(edge), late, early
        edge = replace(
            edge,
            early=with_its_commit(edge.early),
            late=with_its_commit(edge.late),
            within=edge if of_releases else None,
        )
        line = repository.line(early, late)
        while True:
            points = [
                Revision(one, repository.pin(one), one)
                for one in line
                if one not in (edge.early.commit, edge.late.commit)
            ]
            _log.info(f"{count(len(points), 'commit')} to search")
            edge = self._search(edge, held, points)
            parents = repository.parents(edge.late.commit) if edge.late.commit else []
            if edge.untested or len(parents) != 2 or parents[0] != edge.early.commit or line[-1] == parents[1]:
                break
            line = repository.line(*parents)  # what the merge brought in
        if not edge.untested and not (edge.early.commit and edge.late.commit):
            other = edge.early if edge.late.commit else edge.late
            self.notes.append(f"No commit is to blame: {other.name} differs from the commit that it stands on.")
        if edge.untested and edge.early.commit and edge.late.commit:  # with what any merge among them brought in
            edge = replace(edge, untested=repository.all_between(edge.early.commit, edge.late.commit))
        return replace(edge, subject=repository.subject(edge.late.commit) if edge.late.commit else "")

    def _search(self, edge: Edge, held: Pins, between: list[Revision]) -> Edge:
        points = [edge.early, *between, edge.late]
        late_is_like_the_candidate = edge.begins != self.target.fixed

        def probe(picks: list[int]) -> list[bool | None]:
            asked = [
                (f"{edge.package} {_brief(points[at])}", {**held, edge.package: points[at].value or ""}) for at in picks
            ]
            return [
                None if like is None else like == late_is_like_the_candidate
                for like in self.stack_trials.like_the_candidate(asked)
            ]

        found = search.boundary(len(points), probe, self.width)
        if found.returns is not None:
            self.notes.append(
                f"The finding comes and goes: it {'is gone' if edge.begins else 'is back'} at {edge.package} "
                f"{points[found.returns].name}, so it changes again after that. This is the first change that was seen."
            )
        untested = [point.name for point in points[found.before + 1 : found.after]]
        return replace(edge, early=points[found.before], late=points[found.after], untested=untested)


def _reversed(edge: Edge) -> Edge:
    return replace(edge, early=edge.late, late=edge.early, begins=not edge.begins)


def _brief(point: Revision) -> str:
    return point.commit[:10] or point.name
