"""What every launcher does. It takes jobs, and knows nothing of cells or scenarios."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from runner.launch.jobs import Job
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit


@dataclass(frozen=True)
class JobStatus:
    """Where a job stands. How its tasks went is for their own files to say."""

    state: Literal["held", "queued", "running", "ended"]  # a held job is not submitted yet
    id: str = ""  # the scheduler's
    detail: str = ""
    job_exit: JobExit | None = None

    def __str__(self) -> str:
        return str(self.job_exit) if self.job_exit else f"is {self.state}{f': {self.detail}' if self.detail else ''}"


class Launcher(Protocol):
    @property
    def queues(self) -> bool:
        """Whether its jobs wait their turn elsewhere, and go on without the controller."""

    def gpus(self) -> int:
        """On one machine."""

    def time_limit_s(self) -> float | None: ...

    def check(self, jobs: Collection[Job]) -> None:
        """Refuses jobs that could never run, and leaves nothing behind."""

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        """What would be submitted for each."""

    def submit(self, job: Job) -> None: ...

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        """Takes on another command's jobs. `watched` says that this other command is still running."""

    def poll(self) -> dict[str, JobStatus]:
        """By name, every job that was submitted or adopted."""

    def cancel(self, only: str | None = None) -> None:
        """Ends every job that has not ended, or the one named."""

    def close(self, run: RunFolder) -> None:
        """Called as a command ends. Once every job has ended, nothing of the run is left anywhere but in its folder."""


@runtime_checkable
class Remote(Protocol):
    """A launcher whose nodes see none of this machine's files, and whose images this machine need not run."""

    def output_of(self, image: str, command: Sequence[str]) -> str: ...

    def trust(self, run: RunFolder) -> None:
        """Lets it start what the folder says is needed to fetch the run's files. Otherwise it only looks."""
