"""What changed between the stacks' code and config keys, and how much of it the cells ran."""

from __future__ import annotations

import json
from collections import defaultdict

from runner.formatting import count, listing, short_listing
from runner.judge.verdict import KeyChange, PackageReach, Reach, Verdict
from runner.report.costs import Table
from runner.store.manifest import Stack

_MOST_KEYS_NAMED = 6
_MOST_FUNCTIONS_NAMED = 3
_TITLES = {"new default": "New defaults in", "gone": "Gone from", "new": "New in"}
_HOW_IT_IS_COUNTED = "A function counts as run if any cell called it, though not every line of it need have run."


def sentences(verdict: Verdict, candidate: Stack) -> list[str]:
    """For the terminal and the head of a report. Empty if the candidate changes no training code and no key."""
    found = []
    reach = _reach(verdict, candidate)
    changed = [package for package in reach.packages if package.changed] if reach else []
    for package in changed:
        found.append(
            f"{package.package}: the cells ran {package.changed_run:,} of the {count(package.changed, 'function')} "
            f"that changed, with {_share_of_lines(package)} of the changed lines."
        )
    if reach and (largest := reach.largest_not_run[:_MOST_FUNCTIONS_NAMED]):
        named = listing(f"{function.name} ({count(function.lines, 'line')})" for function in largest)
        found.append(f"The largest {'changes' if largest[1:] else 'change'} that no cell ran: {named}.")
    by_title = defaultdict(list)
    for change in _key_changes(verdict, candidate):
        by_title[f"{_TITLES[change.change]} {change.config}"].append(_describe(change))
    for title, described in by_title.items():
        found.append(f"{title}: {short_listing(described, _MOST_KEYS_NAMED)}.")
    return found


def tables(verdict: Verdict, candidate: Stack) -> list[Table]:
    """The reach in each library, the largest changes that no cell ran, and the keys. Some may have no rows."""
    reach = _reach(verdict, candidate)
    packages = [package for package in reach.packages if package.functions_run or package.changed] if reach else []
    not_run = reach.largest_not_run if reach else []
    return [
        Table(
            "How much of the training code was run",
            ["Library", "Functions run", "Changed functions run", "Changed lines in those"],
            [_row(package) for package in packages],
            _HOW_IT_IS_COUNTED,
        ),
        Table(
            "The largest changes that no cell ran",
            ["Function", "Where", "Changed lines"],
            [[function.name, f"{function.file}:{function.line}", f"{function.lines:,}"] for function in not_run],
        ),
        Table(
            "Changes to config keys",
            ["Key", "Of", "Change"],
            [[_describe(change), change.config, change.change] for change in _key_changes(verdict, candidate)],
            "+sweep=options tries each key of the candidate's DeepSpeed.",
        ),
    ]


def _reach(verdict: Verdict, candidate: Stack) -> Reach | None:
    return next((reach for reach in verdict.reach if reach.candidate == candidate.label), None)


def _key_changes(verdict: Verdict, candidate: Stack) -> list[KeyChange]:
    return [change for change in verdict.key_changes if change.candidate == candidate.label]


def _describe(change: KeyChange) -> str:
    if change.change != "new default":
        return change.key
    return f"{change.key} from {json.dumps(change.before)} to {json.dumps(change.after)}"


def _row(package: PackageReach) -> list[str]:
    of_all = f"{package.functions_run:,} of {package.functions:,}"
    if not package.changed:
        return [package.package, of_all, "none changed", "-"]
    return [package.package, of_all, f"{package.changed_run:,} of {package.changed:,}", _share_of_lines(package)]


def _share_of_lines(package: PackageReach) -> str:
    """Rounded down, so that 100% means all."""
    return f"{100 * package.changed_lines_run // package.changed_lines}%"
