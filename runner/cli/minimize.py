"""The `minimize` verb."""

from __future__ import annotations

import argparse
import functools
import json

from runner.cli import run_options, triage
from runner.cli.console import show
from runner.errors import UsageError
from runner.formatting import count
from runner.protocol.version import FORMAT
from runner.store.folder import RunFolder
from runner.triage import stack_trials
from runner.triage.reductions import Shape
from runner.triage.reproducer import folder as reproducer
from runner.triage.shrinking import Shrinker
from runner.triage.target import TargetFinding
from runner.triage.trials import Trials

_FILE = "minimize.json"


def main(options: argparse.Namespace) -> int:
    request = run_options.read(options)
    if request.plan.command:
        raise UsageError("minimize cannot shrink your own command. Give its config as ds_config=, without command=.")
    if request.plan.changed:
        raise UsageError("minimize shrinks one config. Give it as ds_config=, without candidate.ds_config=.")
    return triage.chase(options, request, functools.partial(_minimize, options))


def _minimize(options: argparse.Namespace, run: RunFolder, target: TargetFinding, trials: Trials) -> int:
    seen = Shrinker(target, trials, stack_trials.repeats_for(target, options.repeats)).run()
    cell, steps = seen.target.cell, seen.target.manifest.plan.steps
    shape = Shape.of(cell)
    needed = shape.needed_axes() | {".".join(keys): value for keys, value in shape.needed_keys().items()}
    made = reproducer.make(run, seen, trials, trials.ends(target.manifest, target.candidate))
    stored = {"format": FORMAT, "from": target.cell.id, "axes": cell.axes, "ranks": cell.ranks, "steps": steps}
    stored |= {"ds_config": shape.config, "needed": needed, "finding": seen.target.finding.summary}
    stored |= {
        "run": seen.run.path.relative_to(run.path).as_posix(),
        "reproduces": made.reproduces,
        "why_not": made.why_not,
    }
    run.write(_FILE, json.dumps(stored, indent=1))

    show(f"\nMINIMIZED to {count(cell.ranks, 'rank')} and {steps} steps of {cell.model}: {seen.target.finding.summary}")
    show("Each of these is needed:" if needed else "It needs no setting at all.")
    for name, value in needed.items():
        show(f"  {name}={value}")
    if made.reproduces:
        passes = ", and passes on the good one" * (len(target.manifest.stacks) > 1)
        show(f"\nThe reproducer fails on the bad stack{passes}. In its folder: {reproducer.torchrun(seen.target)}")
    else:
        show(f"\nIt is NOT reproduced outside the runner: {made.why_not.rstrip('.')}.")
    show(f"Draft issue: {run.path / reproducer.NAME / 'ISSUE.md'}")
    return 0
