"""What every launcher does. It takes jobs, and knows nothing of cells or scenarios."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

JobState = Literal["queued", "running", "ended"]


@dataclass(frozen=True)
class Start:
    """One turn: the worker, started once on every node of the job, in one stack."""

    turn_file: Path
    python: Path
    variables: dict[str, str]


@dataclass(frozen=True)
class Job:
    """One resource shape, and the turns that use it one after another. Other paths are relative to `root`."""

    name: str
    root: Path
    worker: Path  # the folder that holds the worker's package
    nodes: int
    procs_per_node: int
    device: str
    turns: list[Start]


class Launcher(Protocol):
    def submit(self, job: Job) -> None: ...

    def poll(self) -> dict[str, JobState]:
        """The state of every job submitted. How its tasks went is for their own files to say."""
        ...

    def cancel(self) -> None:
        """Ends every job that has not ended."""
        ...
