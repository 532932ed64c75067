"""What a job's own files say of how it went."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from runner.launch.jobs import Job, Start
from runner.store.ending import Ending
from runner.store.folder import holds
from runner.worker.protocol import read_tail, started_file

_TAIL_BYTES = 64_000
_LINES_SHOWN = 3
# What Slurm, submitit and a container engine say as they clear up would crowd out the cause.
_FALLOUT = re.compile(r"^(srun:|submitit) | CANCELLED AT |\blevel=(error|warning) msg=")


def tail(logs: Iterable[Path]) -> str:
    return "\n".join(read_tail(log, _TAIL_BYTES) for log in sorted(logs))


def turn_logs(job: Job, turn: Start) -> list[Path]:
    return list(job.folder.glob(f"{turn.turn_file.stem}.*log"))


def last_words(text: str) -> str:
    return " | ".join([" ".join(line.split())[:300] for line in text.splitlines() if line.strip()][-_LINES_SHOWN:])


def of_a_job_that_ran(job: Job) -> Ending:
    for turn in job.turns:
        if not holds(job.folder, started_file(turn.turn_file).name):
            logs = turn_logs(job, turn) or job.folder.glob("*.out")
            own = [line for line in tail(logs).splitlines() if not _FALLOUT.search(line)]
            return Ending(cause="no_worker", detail=last_words("\n".join(own) or tail(turn_logs(job, turn))))
    return Ending(cause="finished")
