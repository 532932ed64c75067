"""The `bisect` verb."""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.cli import run_options, triage
from runner.cli.console import show
from runner.errors import UsageError
from runner.formatting import count, listing, short_listing
from runner.protocol.version import FORMAT
from runner.store.folder import RunFolder
from runner.triage import releases
from runner.triage.bisection import Bisection, ChangePoint
from runner.triage.stack_trials import StackTrials
from runner.triage.target import TargetFinding
from runner.triage.trials import Trials

_FILE = "bisect.json"
_MOST_UNTESTED_NAMED = 8


def main(options: argparse.Namespace) -> int:
    """Finds the release or commit at which a finding began or was fixed. Returns the exit status."""
    request = run_options.read(options, may_fetch=True)
    if len(request.sides) < 2:
        raise UsageError("bisect needs two ends. Add a candidate, such as candidate.deepspeed=0.18.2.")
    if options.repo and ":" not in options.repo and not Path(options.repo).expanduser().is_dir():
        raise UsageError(f"--repo {options.repo} is not a folder. Give a checkout, or a git URL.")
    return triage.investigate(options, request, functools.partial(_bisect, options))


def _bisect(options: argparse.Namespace, run: RunFolder, target: TargetFinding, trials: Trials) -> int:
    stack_trials = StackTrials(target, trials, options.repeats)
    parallel_trials = options.jobs or triage.parallel_trials(trials.request, target.cell.ranks, target.timed)
    spec = next(spec for spec in run_options.stacks(trials.request) if spec.name == target.candidate.name)
    places = releases.places_of(spec)
    bisection = Bisection(target, stack_trials, trials.home, parallel_trials, options.pre, options.repo, places)
    changes = bisection.run()
    if stack_trials.repeats > 1:
        bisection.notes.append(f"A point counted as clear only after {stack_trials.repeats} clean runs.")

    result = {
        "format": FORMAT,
        **_json_fields(changes[0]),
        "together_with": [_json_fields(change) for change in changes[1:]],
        "cell": target.cell.id,
        "signal": target.finding.signal,
        "finding": target.finding.summary,
        "notes": bisection.notes,
        "trials": [record.model_dump() for record in stack_trials.records],
    }
    run.write(_FILE, json.dumps(result, indent=1))

    lines = [""]
    if len(changes) > 1:
        lines.append(f"It takes {listing(change.package for change in changes)} together.")
    for change in changes:
        lines += _describe(change)
    show("\n".join(lines))
    show(f"  In {target.cell.id}: {target.finding.summary}")
    for note in bisection.notes:
        show(f"Note: {note}")
    show(f"\n{count(len(stack_trials.records), 'trial')}: {run.path / _FILE}")
    return 0


def _json_fields(change: ChangePoint) -> dict[str, Any]:
    early_key, late_key = ("last_good", "first_bad") if change.begins else ("last_bad", "first_good")
    fields: dict[str, Any] = {
        "package": change.package,
        early_key: change.early.name,
        late_key: change.late.name,
        "untested": change.untested,
    }
    if change.subject:
        fields["subject"] = change.subject
    if change.releases:
        fields["releases"] = _json_fields(change.releases)
    return fields


def _describe(change: ChangePoint) -> Iterator[str]:
    if change.releases:
        yield from _describe(change.releases)
    verb = "BEGAN" if change.begins else "FIXED"
    if change.untested:
        yield f"{verb} in {change.package} after {change.early.name}, and by {change.late.name}"
        untested = short_listing(change.untested, _MOST_UNTESTED_NAMED)
        yield f"  It is that one, or one of these, which could not be judged: {untested}."
    else:
        subject = f" ({change.subject})" if change.subject else ""
        earlier_state = "good" if change.begins else "bad"
        yield f"{verb} at {change.package} {change.late.name}{subject}"
        yield f"  The last {earlier_state} one is {change.early.name}."
