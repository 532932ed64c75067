"""The `upgrade` verb."""

from __future__ import annotations

import argparse
import functools
import json
from dataclasses import replace

from runner.cli import arguments, plan, report, run_options, triage
from runner.cli.console import say, show
from runner.cli.main import UNDECIDED
from runner.errors import UsageError
from runner.plan import request as requests
from runner.plan import sides
from runner.plan.request import RunRequest
from runner.protocol.version import FORMAT
from runner.report import files
from runner.report import upgrade as upgrade_report
from runner.stacks import prepare
from runner.store import upgrade as upgrade_file
from runner.store.folder import RunFolder
from runner.store.manifest import Stack
from runner.store.upgrade import Upgrade
from runner.triage import releases
from runner.triage.trials import UNCHANGED, Pins, Trials, with_stacks
from runner.triage.upgrade import ranges
from runner.triage.upgrade.answer import Answer, UpgradeSearch
from runner.triage.upgrade.ranges import Ranges

_REQUIREMENTS = "requirements.txt"
_UNFINISHED = "The search is unfinished. The same command carries it on."


def main(options: argparse.Namespace) -> int:
    """Finds the newest versions that qualify, and writes them down. Returns the exit status."""
    allowed, request = _read(options)
    folder = run_options.named_folder(request.settings.out, "upgrade")
    _require_usable(folder)
    report.read_waivers(request.settings.waivers)
    say(plan.summary(request))

    with folder.owned():
        baseline = _build(request, {}).model_copy(update={"named": request.sides[0].named})
        _write(folder, Answer(Upgrade(no_answer=_UNFINISHED)))
        trials = Trials(request, folder.path / triage.TRIALS, run_options.as_typed(options), baseline.lock)
        ranks = max(cell.ranks for cell in request.plan.cells)
        width = options.jobs or triage.parallel_trials(request, ranks, timed=request.plan.times_every_cell)
        places = releases.places_of(run_options.stacks(request)[-1])
        search = UpgradeSearch(
            trials, baseline, allowed, functools.partial(_build, request), places, options.pre, width
        )
        try:
            found = search.run()
        except KeyboardInterrupt:
            say(f"Interrupted. To carry on, repeat the command with out={folder.path}")
            return UNDECIDED
        _write(folder, found)

    show(upgrade_report.render_text(found.upgrade))
    if found.requirements is None:
        show(f"\nOnce that is mended, repeat the command. With out={folder.path}, it keeps the runs that still hold.")
        return UNDECIDED
    show(f"\nReport: {folder.path / files.PAGE}, with {_REQUIREMENTS} and {upgrade_file.FILE} beside it")
    return 0


def _read(options: argparse.Namespace) -> tuple[Ranges, RunRequest]:
    """The ranges, and the request of the same job with no package moved, since a run takes no range."""
    folders = [folder.expanduser() for folder in options.config_dir]
    typed = requests.read(options.overrides, folders, lambda settings: run_options.launcher(settings).gpus(), False)
    allowed = ranges.read(typed.sides[1:])
    unmoved = with_stacks(run_options.as_typed(options), typed.sides[0].named, allowed.fixed or UNCHANGED)
    # A stack has these only if a cell runs them, and the baseline must be the one that the trials have.
    on_demand = [package for package in requests.ADDED_ON_DEMAND if package in allowed.named]
    unmoved.append(f"also_test={json.dumps([*typed.settings.also_test, *on_demand])}")
    _, unmoved_options = arguments.parse(["run", *unmoved])
    request = run_options.read(unmoved_options, may_fetch=True)
    run_options.require_cells(request)
    return allowed, request


def _require_usable(folder: RunFolder) -> None:
    if folder.holds_a_run():
        raise UsageError(f"out={folder.path} holds a run, and no upgrade. Choose a new or empty folder.")
    if not (folder.path / upgrade_file.FILE).is_file():
        folder.check_free()


def _build(request: RunRequest, candidate: Pins) -> Stack:
    """Builds the baseline with those keys changed, or with none the baseline itself."""
    with_it = replace(request, sides=sides.parse(request.sides[0].named, candidate))
    specs = run_options.stacks(with_it)
    return prepare.from_pins(specs, request.default_pins, True, say, run_options.images(with_it))[-1].stack


def _write(folder: RunFolder, found: Answer) -> None:
    """An earlier command's requirements.txt must not outlive its answer."""
    if found.requirements is None:
        (folder.path / _REQUIREMENTS).unlink(missing_ok=True)
    else:
        folder.write(_REQUIREMENTS, found.requirements)
    folder.write(upgrade_file.FILE, found.upgrade.model_dump_json(indent=1))
    folder.write(files.PAGE, f"{upgrade_report.render_page(found.upgrade)}\n<!-- format {FORMAT} -->\n")
