"""What a job's own files say of how it went."""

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
# What Slurm, submitit and a container engine say as they clear up would crowd out the cause.
_FALLOUT = re.compile(r"^(srun:|submitit) | CANCELLED AT |\blevel=(error|warning) msg=")


def tail(logs: Iterable[Path]) -> str:
    return "\n".join(read_tail(log, _TAIL_BYTES) for log in sorted(logs))


def step_logs(job: Job, job_step: JobStepLaunch) -> list[Path]:
    return list(job.folder.glob(f"{job_step.step_file.stem}.*log"))


def last_lines(text: str) -> str:
    return " | ".join([" ".join(line.split())[:300] for line in text.splitlines() if line.strip()][-_LINES_SHOWN:])


def exit_of_finished_job(job: Job) -> JobExit:
    for job_step in job.job_steps:
        if not has_entry(job.folder, started_file(job_step.step_file).name):
            logs = step_logs(job, job_step) or job.folder.glob("*.out")
            own = [line for line in tail(logs).splitlines() if not _FALLOUT.search(line)]
            return JobExit(cause="no_worker", detail=last_lines("\n".join(own) or tail(step_logs(job, job_step))))
    return JobExit(cause="finished")
