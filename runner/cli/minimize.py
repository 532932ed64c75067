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
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.triage import stack_trials
from runner.triage.command_shrinking import CommandShrinker
from runner.triage.reproducer import folder as reproducer
from runner.triage.shrinking import Shrinker
from runner.triage.target import TargetFinding
from runner.triage.trials import Trials

_FILE = "minimize.json"


def main(options: argparse.Namespace) -> int:
    """Shrinks a failing cell, and writes a standalone reproducer for it. Returns the exit status."""
    request = run_options.read(options, may_fetch=True)
    if request.plan.changed:
        raise UsageError("minimize shrinks one config. Give it as ds_config=, without candidate.ds_config=.")
    return triage.investigate(options, request, functools.partial(_minimize, options))


def _shrinker(run: RunFolder, target: TargetFinding, trials: Trials, repeats: int) -> Shrinker:
    if target.manifest.plan.command is None:
        return Shrinker(target, trials, repeats)
    attempts = Collector(run).evidence().of(target.manifest.baseline.name, target.cell.id)
    return CommandShrinker(target, trials, repeats, is_probed=any(attempt.probed for attempt in attempts))


def _minimize(options: argparse.Namespace, run: RunFolder, target: TargetFinding, trials: Trials) -> int:
    shrinker = _shrinker(run, target, trials, stack_trials.repeats_for(target, options.repeats))
    smallest = shrinker.run()
    cell = smallest.target.cell
    steps = shrinker.steps_of(smallest.target)
    summary = smallest.target.finding.summary
    setup = shrinker.setup_of(smallest.target)
    needed = setup.needed_axes() | {".".join(keys): value for keys, value in setup.needed_keys().items()}
    script = reproducer.make(run, smallest, setup, trials, trials.ends(target.manifest, target.candidate))

    result = {
        "format": FORMAT,
        "from": target.cell.id,
        "axes": cell.axes,
        "ranks": cell.ranks,
        "steps": steps,
        "ds_config": setup.config,
        "needed": needed,
        "finding": summary,
        "run": smallest.run.path.relative_to(run.path).as_posix(),
        "reproduces": script.reproduces,
        "why_not": script.why_not,
    }
    run.write(_FILE, json.dumps(result, indent=1))

    job = "your command" if target.manifest.plan.command else cell.model
    show(f"\nMINIMIZED to {count(cell.ranks, 'rank')} and {steps or 'all'} steps of {job}: {summary}")
    show("Each of these is needed:" if needed else "It needs no setting at all.")
    for name, value in needed.items():
        show(f"  {name}={value}")
    if target.manifest.plan.command:
        show(f"\nThe smallest run that fails: {smallest.run.path}")
    elif script.reproduces:
        passes = ", and passes on the good one" if len(target.manifest.stacks) > 1 else ""
        command = reproducer.torchrun_command(smallest.target)
        show(f"\nThe reproducer fails on the bad stack{passes}. In its folder: {command}")
    else:
        show(f"\nIt is NOT reproduced outside the runner: {script.why_not.rstrip('.')}.")
    show(f"Draft issue: {run.path / reproducer.NAME / 'ISSUE.md'}")
    return 0
