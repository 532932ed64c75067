"""`--detach` where there is no queue: the controller itself goes on in the background."""

from __future__ import annotations

import argparse
import subprocess
import sys
import time

from runner.store.folder import RunFolder

LOG = "controller.log"


def start(run: RunFolder, options: argparse.Namespace) -> None:
    """Returns once it has taken the run over, so that `status` and `cancel` find it."""
    folders = [f"--config-dir={folder}" for folder in options.config_dir]
    command = [sys.executable, "-m", "runner", "run", *folders, *options.overrides, f"out={run.path}"]
    with (run.path / LOG).open("ab") as log:
        controller = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    while controller.poll() is None and not run.is_owned():
        time.sleep(0.2)
