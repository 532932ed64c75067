"""How a job ended. It is kept in the job's folder, since a scheduler soon forgets."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from runner.config.record import Record
from runner.protocol.files import write_atomically
from runner.protocol.version import FORMAT
from runner.store import formats

Cause = Literal[
    "finished",
    "time_limit",
    "preempted",
    "evicted",
    "node_failure",
    "out_of_memory",
    "requeued",
    "cancelled",
    "not_submitted",
    "no_worker",  # it ran, and the worker never came up
    "impossible",  # it cannot run as asked, however often it is tried
    "unknown",
]
_FILE = "ending.json"
_IN_WORDS: dict[Cause, str] = {
    "finished": "finished",
    "time_limit": "reached its time limit",
    "preempted": "was preempted",
    "evicted": "was evicted",
    "node_failure": "lost a node",
    "out_of_memory": "ran out of memory",
    "requeued": "was requeued",
    "cancelled": "was cancelled",
    "not_submitted": "was never submitted",
    "no_worker": "could not start the worker",
    "impossible": "cannot run",
    "unknown": "ended, and the scheduler does not say why",
}


class JobExit(Record):
    """`ending.json`. As text, it completes a sentence that begins with the job."""

    format: int = FORMAT
    cause: Cause
    detail: str = ""
    id: str = ""  # the scheduler's

    def __str__(self) -> str:
        return f"{_IN_WORDS[self.cause]}: {self.detail}" if self.detail else _IN_WORDS[self.cause]

    def write(self, job_folder: Path) -> None:
        """Writes it into the job's folder."""
        write_atomically(job_folder / _FILE, self.model_dump_json(indent=1))

    @classmethod
    def read(cls, job_folder: Path) -> JobExit | None:
        """None if the job's exit is not recorded, or the record is damaged."""
        try:
            return cls.model_validate(formats.load(job_folder / _FILE))
        except (OSError, ValueError):
            return None
