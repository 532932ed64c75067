"""Works out how much of the libraries' training code, and of what changed in it, the cells ran."""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from runner.judge.verdict import CellVerdict, ChangedFunction, PackageReach, Reach
from runner.protocol.source_lines import DIGEST_LENGTH
from runner.store.attempt import Evidence
from runner.store.manifest import Stack

_MOST_LISTED = 25


class Function(NamedTuple):
    """One function of a stack's training code."""

    file: str
    name: str
    first_line: int
    digests: str  # of its lines of code, joined together

    @property
    def package(self) -> str:
        """The one that it is part of."""
        return self.file.partition("/")[0]

    @property
    def place(self) -> str:
        """As it stands in `Attempt.reached`."""
        return f"{self.file}:{self.first_line}"

    def lines(self) -> Counter[str]:
        """The digest of each line, with how often it occurs."""
        starts = range(0, len(self.digests), DIGEST_LENGTH)
        return Counter(self.digests[start : start + DIGEST_LENGTH] for start in starts)


def functions_of(evidence: Evidence, stack: str) -> list[Function]:
    """All that the stack check listed. A user's command, and a run of an earlier release, have none."""
    return _parsed(evidence.stack_facts(stack).get("functions", "{}"))


@functools.lru_cache(maxsize=4)
def _parsed(index: str) -> list[Function]:
    return [Function(file, *fields) for file, functions in json.loads(index).items() for fields in functions]


def of_candidate(evidence: Evidence, baseline: Stack, candidate: Stack, cells: Iterable[CellVerdict]) -> Reach | None:
    """Only a cell that ran to its end and got an answer counts. None where no functions were listed."""
    functions = functions_of(evidence, candidate.name)
    if not functions:
        return None
    answered = [cell.id for cell in cells if cell.outcome not in ("incomplete", "skipped")]
    attempts = [attempt for cell_id in answered for attempt in evidence.of(candidate.name, cell_id)]
    reached = {place for attempt in attempts if attempt.status == "ok" for place in attempt.reached}
    changed = _changed_lines(functions_of(evidence, baseline.name), functions)

    packages = []
    for package in dict.fromkeys(function.package for function in functions):
        own = [function for function in functions if function.package == package]
        run = [function for function in own if function.place in reached]
        packages.append(
            PackageReach(
                package=package,
                functions=len(own),
                functions_run=len(run),
                changed=sum(function in changed for function in own),
                changed_run=sum(function in changed for function in run),
                changed_lines=sum(changed.get(function, 0) for function in own),
                changed_lines_run=sum(changed.get(function, 0) for function in run),
            )
        )
    not_run = sorted(
        (function for function in changed if function.place not in reached), key=changed.__getitem__, reverse=True
    )
    largest = [
        ChangedFunction(file=function.file, line=function.first_line, name=function.name, lines=changed[function])
        for function in not_run[:_MOST_LISTED]
    ]
    return Reach(candidate=candidate.label, packages=packages, largest_not_run=largest)


def _changed_lines(old: list[Function], new: list[Function]) -> dict[Function, int]:
    """For each function that is new or changed, how many lines of code differ. One that only moved is neither."""
    unchanged = {function.digests for function in old}
    old_packages = {function.package for function in old}
    by_name = defaultdict(list)  # a property's getter and setter share one
    for function in old:
        by_name[function.file, function.name].append(function)
    changed = {}
    for function in new:
        if function.digests in unchanged or function.package not in old_packages:
            continue
        lines = function.lines()
        earlier_versions = [earlier.lines() for earlier in by_name[function.file, function.name]] or [Counter()]
        changed[function] = min(
            max((lines - earlier).total(), (earlier - lines).total(), 1) for earlier in earlier_versions
        )
    return changed
