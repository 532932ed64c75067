"""What `bisect`, `minimize` and `upgrade` share. The first two begin with a run, and choose a finding in it."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import replace

from runner.cli import run, run_options
from runner.cli.console import say, show
from runner.cli.main import UNDECIDED
from runner.plan.request import RunRequest
from runner.report import files
from runner.store.folder import RunFolder
from runner.triage.target import NoFindingError, TargetFinding, check_selection, choose
from runner.triage.trials import Trials

TRIALS = "trials"
_PARALLEL_TRIALS = 3


def investigate(
    options: argparse.Namespace, request: RunRequest, action: Callable[[RunFolder, TargetFinding, Trials], int]
) -> int:
    """Does the first run, chooses a finding in it, and calls `action` with that. Returns the exit status."""
    folder = run_options.folder(request.settings)
    check_selection(request.plan, options.cell, options.signal)
    run.execute(replace(request, settings=request.settings.model_copy(update={"diagnose": False})), folder)
    verdict = files.stored_verdict(folder)
    if verdict is None or verdict.unfinished:
        show(f"\nThe first run is unfinished. To carry on, repeat the command with out={folder.path}")
        return UNDECIDED
    try:
        target = choose(folder.manifest(), verdict, options.cell, options.signal)
        say(f"\nInvestigating {target.cell.id} on the {target.finding.stack}: {target.finding.summary}")
        with folder.owned():
            return action(folder, target, Trials(request, folder.path / TRIALS, run_options.as_typed(options)))
    except NoFindingError as error:
        show(f"\n{error}")
    except KeyboardInterrupt:
        say(f"Interrupted. To carry on, repeat the command with out={folder.path}")
    return UNDECIDED


def parallel_trials(request: RunRequest, ranks: int, timed: bool) -> int:
    """How many run at once by default: one, where they would take the same GPUs or disturb each other's times."""
    if run_options.launcher(request.settings).queues:
        return 1 if timed else _PARALLEL_TRIALS
    if timed or request.plan.on_gpus:
        return 1
    return max(1, min(_PARALLEL_TRIALS, len(os.sched_getaffinity(0)) // ranks))
