"""Keeps each job's ending in the run folder, and clears up after one that was cut off."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Mapping

from runner.launch import jobs as job_files
from runner.launch.interface import Launcher, Standing
from runner.launch.jobs import Job
from runner.store.ending import Ending
from runner.store.folder import RunFolder, holds
from runner.worker import secrets
from runner.worker.protocol import RESULT_FILE, scratch_folder


def unended(run: RunFolder) -> list[Job]:
    return [job for job in job_files.stored(run) if Ending.read(job.folder) is None]


def note_ending(job: Job, standing: Standing) -> None:
    if standing.state != "ended" or standing.ending is None or Ending.read(job.folder):
        return
    with contextlib.suppress(PermissionError):  # someone else's run
        clear_up(job, [turn.secrets for turn in job.turns])
        standing.ending.model_copy(update={"id": standing.id}).write(job.folder)


def clear_up(job: Job, variables: Iterable[Mapping[str, str]]) -> None:
    """The worker removes checkpoints, and blots secrets out, only for the ranks that it sees end."""
    cut_off = [one for one in job.attempts() if not holds(one, RESULT_FILE)]
    for folder in cut_off:
        shutil.rmtree(scratch_folder(folder), ignore_errors=True)
    printed = [path for one in cut_off for kind in ("log", "error") for path in one.rglob(f"rank-*.{kind}")]
    for known in (os.environ, *variables):
        for log in (*job.folder.glob("*.log"), *job.folder.glob("*.out"), *printed):
            secrets.blot(log, known)


def cancel(run: RunFolder, launcher: Launcher) -> None:
    launcher.cancel()
    standings = launcher.poll()
    for job in unended(run):
        if job.name in standings:
            note_ending(job, standings[job.name])
