"""Works out how a job ended from the logs and marker files in its folder."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from runner.launch.jobs import Job, JobStepLaunch
from runner.protocol.files import has_entry, read_tail
from runner.protocol.layout import started_file
from runner.store.job_exit import JobExit

_TAIL_BYTES = 64_000
_LINES_SHOWN = 3
# Lines that Slurm, submitit and container engines print while cleaning up. They would hide the real cause.
_CLEANUP_NOISE = re.compile(r"^(srun:|submitit) | CANCELLED AT |\blevel=(error|warning) msg=")


def tail(logs: Iterable[Path]) -> str:
    """Read the end of each log, joined in order of file name."""
    return "\n".join(read_tail(log, _TAIL_BYTES) for log in sorted(logs))


def step_logs(job: Job, job_step: JobStepLaunch) -> list[Path]:
    """List the log files that a job step has written so far."""
    return list(job.folder.glob(f"{job_step.step_file.stem}.*log"))


def last_lines(text: str) -> str:
    """Shorten output to its last few non-empty lines, joined into one line for a message."""
    lines = [" ".join(line.split())[:300] for line in text.splitlines() if line.strip()]
    return " | ".join(lines[-_LINES_SHOWN:])


def exit_of_finished_job(job: Job) -> JobExit:
    """Classify a job that ran to its end: "finished", or "no_worker" if a job step's worker never started."""
    for job_step in job.job_steps:
        if not has_entry(job.folder, started_file(job_step.step_file).name):
            return JobExit(cause="no_worker", detail=_why_no_worker(job, job_step))
    return JobExit(cause="finished")


def _why_no_worker(job: Job, job_step: JobStepLaunch) -> str:
    worker_logs = step_logs(job, job_step)
    output = tail(worker_logs or job.folder.glob("*.out"))
    without_noise = "\n".join(line for line in output.splitlines() if not _CLEANUP_NOISE.search(line))
    return last_lines(without_noise or tail(worker_logs))
