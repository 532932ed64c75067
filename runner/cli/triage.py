"""What `bisect` and `minimize` share: the first run, which also checks both ends, and the choice of a finding."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from runner.cli import run, run_options
from runner.cli.console import say, show
from runner.cli.main import UNDECIDED
from runner.plan.request import RunRequest
from runner.report import files
from runner.store.folder import RunFolder
from runner.triage.target import NoFindingError, TargetFinding, check_selection, choose
from runner.triage.trials import Trials

TRIALS = "trials"


def investigate(
    options: argparse.Namespace, request: RunRequest, action: Callable[[RunFolder, TargetFinding, Trials], int]
) -> int:
    """Does the first run, chooses a finding in it, and calls `action` with that. Returns the exit status."""
    folder = run_options.folder(request.settings)
    check_selection(request.plan, options.cell, options.signal)
    run.execute(request, folder)
    verdict = files.stored_verdict(folder)
    if verdict is None or verdict.unfinished:
        show(f"\nThe first run is unfinished. To carry on, repeat the command with out={folder.path}")
        return UNDECIDED
    arguments = [*(f"--config-dir={config_dir}" for config_dir in options.config_dir), *options.overrides]
    try:
        target = choose(folder.manifest(), verdict, options.cell, options.signal)
        say(f"\nInvestigating {target.cell.id} on the {target.finding.stack}: {target.finding.summary}")
        with folder.owned():
            return action(folder, target, Trials(request, folder.path / TRIALS, arguments))
    except NoFindingError as error:
        show(f"\n{error}")
    except KeyboardInterrupt:
        say(f"Interrupted. To carry on, repeat the command with out={folder.path}")
    return UNDECIDED
