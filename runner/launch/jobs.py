"""A job, as a launcher takes it and as its folder keeps it."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path

from pydantic import Field

from runner.config.record import Record, stored_as
from runner.protocol.files import write_atomically
from runner.protocol.messages import JobStep, Task
from runner.protocol.version import FORMAT
from runner.stacks.images.runtimes import Container
from runner.store import formats
from runner.store.folder import RunFolder

WORKER_FOLDER = Path("worker")
CPUS_A_PROC = {"cpu": 1, "cuda": 4}  # what a cluster is asked for, unless the site says
_FILE = "job.json"


class JobStepLaunch(Record):
    """One turn: the worker, started once on every node of the job, in one stack."""

    step_file: Path = stored_as("turn_file")
    python: Path
    variables: dict[str, str]
    secrets: dict[str, str] = Field(default_factory=dict, exclude=True, repr=False)  # never stored
    passed: list[str] = Field(default_factory=list)  # variables of the shell that a container gets too
    container: Container | None = None


class Job(Record):
    """One resource shape, and the turns that use it one after another. Other paths are relative to `root`."""

    format: int = FORMAT
    name: str
    label: str  # sets it apart from every other run's jobs
    launcher: str
    root: Path
    nodes: int
    procs_per_node: int
    device: str
    job_steps: list[JobStepLaunch] = stored_as("turns")
    seconds: float  # an estimate
    after: list[str] = Field(default_factory=list)  # jobs that must end first, however they end
    timed: bool = False  # it shares its cores and GPUs with no other job
    together: bool = False  # its turns are up at once, and their tasks alternate. Never in a queue

    @property
    def folder(self) -> Path:
        return self.root / "jobs" / self.name

    def attempts(self) -> list[Path]:
        """In about the order in which they end."""
        tasks = [enumerate(self._tasks(job_step)) for job_step in self.job_steps]
        placed = sorted(itertools.chain(*tasks), key=lambda one: one[0] * self.together)
        folders, within = (self.root / task.folder for _, task in placed), self.root.resolve() / "attempts"
        return [one for one in folders if one.resolve().is_relative_to(within)]  # the folder may be a stranger's

    def _tasks(self, job_step: JobStepLaunch) -> list[Task]:
        try:
            return JobStep.read(self.root / job_step.step_file).tasks
        except (OSError, ValueError, KeyError, TypeError):  # its attempts are still found by their own files
            return []

    def write(self) -> None:
        write_atomically(self.folder / _FILE, self.model_dump_json(indent=1))

    @classmethod
    def read(cls, folder: Path) -> Job:
        return cls.model_validate(formats.load(folder / _FILE)).model_copy(update={"root": folder.parents[1]})


def stored(run: RunFolder) -> list[Job]:
    jobs = []
    for folder in run.job_folders():
        with contextlib.suppress(OSError, ValueError):  # still being written, and so not submitted
            jobs.append(Job.read(folder))
    return jobs
