"""The description of a job that a launcher is given. It is stored as job.json in the job's folder."""

from __future__ import annotations

import contextlib
from pathlib import Path

from pydantic import Field

from runner.config.record import Record, stored_as
from runner.protocol.files import write_atomically
from runner.protocol.messages import JobStep, Task
from runner.protocol.placement import Device, Placement
from runner.protocol.version import FORMAT
from runner.stacks.images.runtimes import Container
from runner.store import formats
from runner.store.folder import RunFolder

WORKER_FOLDER = Path("worker")
_JOB_FILE = "job.json"


class JobStepLaunch(Record):
    """How to start one job step: the worker, run once on every node of the job, in one stack.

    Attributes:
        step_file: The JobStep file that lists the worker's tasks.
        python: The stack's interpreter. With a container, this is a path inside it.
        variables: Environment variables for the worker. They are stored, and appear on its command line.
        secrets: Environment variables that are never stored or put on a command line.
        passed: Names of variables in the user's shell that a container gets too.
        container: The container to run in, if any.
    """

    step_file: Path = stored_as("turn_file")
    python: Path
    variables: dict[str, str]
    secrets: dict[str, str] = Field(default_factory=dict, exclude=True, repr=False)
    passed: list[str] = Field(default_factory=list)
    container: Container | None = None


class Job(Record):
    """One allocation of nodes, and the job steps that run in it one after another.

    Attributes:
        format: The version of the stored file.
        name: The job's number within the run, which also names its folder.
        label: Its name on the cluster, unique among all runs.
        launcher: The name of the launcher that runs it.
        root: The run folder. Every other path is relative to it.
        nodes: The number of nodes.
        procs_per_node: The number of ranks on each node.
        device: "cpu" or "cuda".
        shares_gpus: It has more ranks than GPUs. Only the local launcher is given such a job.
        job_steps: What to start, in order.
        seconds: An estimate of its run time.
        after: Names of jobs that must end first, however they end.
        timed: It measures speed, so it shares its cores and GPUs with no other job.
        together: All its job steps run at once, and their tasks alternate. Only where the launcher `overlaps_steps`.
    """

    format: int = FORMAT
    name: str
    label: str
    launcher: str
    root: Path
    nodes: int
    procs_per_node: int
    device: Device
    shares_gpus: bool = False
    job_steps: list[JobStepLaunch] = stored_as("turns")
    seconds: float
    after: list[str] = Field(default_factory=list)
    timed: bool = False
    together: bool = False

    @property
    def placement(self) -> Placement:
        """Where its ranks compute."""
        return Placement(self.device, self.shares_gpus)

    @property
    def folder(self) -> Path:
        """The folder with the job's own files and logs."""
        return self.root / "jobs" / self.name

    def attempts(self) -> list[Path]:
        """List the attempt folders of the job's tasks, roughly in the order in which they end."""
        numbered_tasks: list[tuple[int, Task]] = []
        for job_step in self.job_steps:
            numbered_tasks += enumerate(self._tasks(job_step))
        if self.together:  # the job steps alternate, so every first task comes before any second one
            numbered_tasks.sort(key=lambda pair: pair[0])
        folders = [self.root / task.folder for _, task in numbered_tasks]
        # The run folder may have come from someone else, so a path that leads out of it is ignored.
        attempts_folder = self.root.resolve() / "attempts"
        return [folder for folder in folders if folder.resolve().is_relative_to(attempts_folder)]

    def _tasks(self, job_step: JobStepLaunch) -> list[Task]:
        try:
            return JobStep.read(self.root / job_step.step_file).tasks
        except (OSError, ValueError, KeyError, TypeError):  # its attempts are still found by their own files
            return []

    def write(self) -> None:
        """Store the job in its folder, without its secrets."""
        write_atomically(self.folder / _JOB_FILE, self.model_dump_json(indent=1))

    @classmethod
    def read(cls, folder: Path) -> Job:
        """Load the job stored in `folder`. Raises OSError if it is missing, and ValueError if it is damaged."""
        job = cls.model_validate(formats.load(folder / _JOB_FILE))
        return job.model_copy(update={"root": folder.parents[1]})  # the run may have been moved


def read_all(run: RunFolder) -> list[Job]:
    """Load every job of a run."""
    jobs = []
    for folder in run.job_folders():
        with contextlib.suppress(OSError, ValueError):  # still being written, and so not submitted
            jobs.append(Job.read(folder))
    return jobs
