"""Records how each job ended, and cleans up after one that was cut off."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Mapping

from runner.launch import jobs as job_files
from runner.launch.interface import JobStatus, Launcher
from runner.launch.jobs import Job
from runner.protocol import redaction
from runner.protocol.files import has_entry
from runner.protocol.layout import RESULT_FILE, scratch_folder
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit


def unended(run: RunFolder) -> list[Job]:
    """The run's jobs whose exit is not recorded."""
    return [job for job in job_files.read_all(run) if JobExit.read(job.folder) is None]


def record_exit(job: Job, job_status: JobStatus) -> None:
    """Cleans up after a job that has ended and records its exit, unless that has been done."""
    if job_status.state != "ended" or job_status.job_exit is None or JobExit.read(job.folder):
        return
    with contextlib.suppress(PermissionError):  # someone else's run
        clean_up(job, [job_step.secrets for job_step in job.job_steps])
        job_status.job_exit.model_copy(update={"id": job_status.id}).write(job.folder)


def clean_up(job: Job, variables: Iterable[Mapping[str, str]]) -> None:
    """Removes the checkpoints of attempts that were cut off, and redacts secrets from the job's logs.

    The worker does both only for the ranks that it sees end.
    """
    cut_off = [folder for folder in job.attempts() if not has_entry(folder, RESULT_FILE)]
    for folder in cut_off:
        shutil.rmtree(scratch_folder(folder), ignore_errors=True)
    printed = [path for folder in cut_off for kind in ("log", "error") for path in folder.rglob(f"rank-*.{kind}")]
    for environment in (os.environ, *variables):
        for log in (*job.folder.glob("*.log"), *job.folder.glob("*.out"), *printed):
            redaction.redact(log, environment)


def cancel(run: RunFolder, launcher: Launcher) -> None:
    """Cancels every job that the launcher has, and records the exits."""
    launcher.cancel()
    job_statuses = launcher.poll()
    for job in unended(run):
        if job.name in job_statuses:
            record_exit(job, job_statuses[job.name])
