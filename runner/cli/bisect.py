"""The `bisect` verb."""

from __future__ import annotations

import argparse
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.cli import run_options, triage
from runner.cli.console import show
from runner.errors import UsageError
from runner.formatting import count, listing
from runner.plan.request import Request
from runner.protocol.version import FORMAT
from runner.store.folder import RunFolder
from runner.triage.bisection import Bisection, Edge
from runner.triage.stack_trials import StackTrials
from runner.triage.target import TargetFinding
from runner.triage.trials import Trials

_FILE = "bisect.json"
_AT_ONCE_IN_A_QUEUE = 3


def main(options: argparse.Namespace) -> int:
    request = run_options.read(options)
    if len(request.sides) < 2:
        raise UsageError("bisect needs two ends. Add a candidate, such as candidate.deepspeed=0.18.2.")
    if options.repo and ":" not in options.repo and not Path(options.repo).expanduser().is_dir():
        raise UsageError(f"--repo {options.repo} is not a folder. Give a checkout, or a git URL.")
    return triage.chase(options, request, functools.partial(_bisect, options))


def _bisect(options: argparse.Namespace, run: RunFolder, target: TargetFinding, trials: Trials) -> int:
    stack_trials = StackTrials(target, trials, options.repeats)
    bisection = Bisection(
        target, stack_trials, trials.home, options.jobs or _width(trials.request, target), options.pre, options.repo
    )
    edges = bisection.run()
    if stack_trials.repeats > 1:
        bisection.notes.append(f"A point counted as clear only after {stack_trials.repeats} clean runs.")
    stored = {"format": FORMAT, **_fields(edges[0]), "together_with": list(map(_fields, edges[1:]))}
    stored |= {"cell": target.cell.id, "signal": target.finding.signal, "finding": target.finding.summary}
    stored |= {"notes": bisection.notes, "trials": [one.model_dump() for one in stack_trials.tried]}
    run.write(_FILE, json.dumps(stored, indent=1))
    together = [f"It takes {listing(edge.package for edge in edges)} together."] * (len(edges) > 1)
    show("\n".join(["", *together, *(line for edge in edges for line in _told(edge))]))
    show(f"  In {target.cell.id}: {target.finding.summary}")
    for note in bisection.notes:
        show(f"Note: {note}")
    show(f"\n{count(len(stack_trials.tried), 'trial')}: {run.path / _FILE}")
    return 0


def _width(request: Request, target: TargetFinding) -> int:
    """Separate runs on one machine would take the same GPUs, and spoil each other's times."""
    if run_options.launcher(request.settings).queues:
        return 1 if target.timed else _AT_ONCE_IN_A_QUEUE
    if target.timed or request.plan.device == "cuda":
        return 1
    return max(1, min(_AT_ONCE_IN_A_QUEUE, len(os.sched_getaffinity(0)) // target.cell.ranks))


def _fields(edge: Edge) -> dict[str, Any]:
    early, late = ("last_good", "first_bad") if edge.begins else ("last_bad", "first_good")
    fields: dict[str, Any] = {
        "package": edge.package,
        early: edge.early.name,
        late: edge.late.name,
        "untested": edge.untested,
    }
    return (
        fields
        | ({"subject": edge.subject} if edge.subject else {})
        | ({"releases": _fields(edge.within)} if edge.within else {})
    )


def _told(edge: Edge) -> Iterator[str]:
    if edge.within:
        yield from _told(edge.within)
    verb, last = ("BEGAN", "good") if edge.begins else ("FIXED", "bad")
    if edge.untested:
        yield f"{verb} in {edge.package} after {edge.early.name}, and by {edge.late.name}"
        yield f"  It is that one, or one of these, which could not be judged: {listing(edge.untested)}."
    else:
        yield f"{verb} at {edge.package} {edge.late.name}{f' ({edge.subject})' * bool(edge.subject)}"
        yield f"  The last {last} one is {edge.early.name}."
