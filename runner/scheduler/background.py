"""`--detach` where there is no queue: the controller itself goes on in the background."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Sequence

from runner.store.folder import RunFolder

LOG = "controller.log"


def start(run: RunFolder, arguments: Sequence[str]) -> None:
    """Starts `run` with those arguments. Returns once it holds the lock, so that `status` and `cancel` find it."""
    command = [sys.executable, "-m", "runner", "run", *arguments, f"out={run.path}"]
    with (run.path / LOG).open("ab") as log:
        controller = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    while controller.poll() is None and not run.is_owned():
        time.sleep(0.2)
