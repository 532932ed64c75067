"""The `cancel` verb."""

from __future__ import annotations

import argparse
import time

from runner.cli.console import show
from runner.cli.main import UNDECIDED
from runner.errors import UsageError
from runner.formatting import count
from runner.scheduler.job_inspector import JobInspector
from runner.store.folder import RunFolder

_CONTROLLER_WAIT_S = 90


def main(options: argparse.Namespace) -> int:
    """Asks the run's controller to stop, cancels its jobs, and waits until they are gone."""
    run = RunFolder(options.folder)
    run.manifest()
    with JobInspector(run, trusting=True) as before:
        live = before.live()
        if not live and not before.watched:
            show("Nothing of this run is running.")
            return 0
        try:
            run.ask_to_stop()
        except OSError as error:
            raise UsageError(f"{run.path} cannot be written ({error.strerror}). Ask its owner to cancel it.") from None
        before.launcher.cancel()
        before.live()
    deadline = time.monotonic() + _CONTROLLER_WAIT_S
    while run.is_owned() and time.monotonic() < deadline:
        time.sleep(0.2)
    with JobInspector(run) as after:
        after.launcher.cancel()
        if after.live() or after.watched:
            show("The run has been told to stop, and has not done so yet. `status` shows what is left.")
            return UNDECIDED
    show(f"Cancelled {count(len(live), 'job')}. What had finished is kept, and the run's command carries it on.")
    return 0
