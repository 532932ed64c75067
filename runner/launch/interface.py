"""The interface of a launcher. A launcher runs jobs, and knows nothing of cells or scenarios."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from runner.launch.jobs import Job
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit


@dataclass(frozen=True)
class JobStatus:
    """The state of a job in its launcher. The outcomes of its tasks are in their own files.

    Attributes:
        state: "held" while the launcher has not yet submitted the job, then "queued", "running" and "ended".
        id: The job's id in Slurm or Kubernetes. Empty if it has none.
        detail: A clause for the user, such as why the job waits or which nodes it runs on.
        job_exit: On an ended job, why it ended. It is None there only if this command may not fetch the job's files.
            On a job that has NOT ended, it means that the job can never start, and says why. The launcher leaves
            such a job in the queue, so the caller must cancel it.
    """

    state: Literal["held", "queued", "running", "ended"]
    id: str = ""
    detail: str = ""
    job_exit: JobExit | None = None

    def __str__(self) -> str:
        if self.job_exit:
            return str(self.job_exit)
        if self.detail:
            return f"is {self.state}: {self.detail}"
        return f"is {self.state}"


class Launcher(Protocol):
    """Runs the jobs of one run, on this machine or on a cluster.

    A command calls check(), then submit() or adopt(), then poll() until the jobs have ended, and finally close().
    """

    @property
    def queues(self) -> bool:
        """Whether jobs wait in a cluster's queue, and keep running when the controller exits."""

    def gpus(self) -> int:
        """Count the GPUs of the largest node. Raises UsageError if the cluster is there but cannot tell."""

    def time_limit_s(self) -> float | None:
        """Return the longest that one job may run, or None if there is no limit."""

    def overlaps_steps(self) -> bool:
        """Tell whether the steps of one job can be up at once, on the same cores and GPUs."""

    def check(self, jobs: Collection[Job]) -> None:
        """Raise UsageError if any of the jobs could never run. Submits nothing and leaves nothing behind."""

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        """Render what would be submitted for each job, for `plan --scripts`."""

    def submit(self, job: Job) -> None:
        """Accept a job whose folder has been written.

        The launcher may only hold the job, for instance while the queue is full. A later poll() then submits it, so
        the caller must keep polling. If the cluster rejects the job, poll() reports it as ended and "impossible".
        """

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        """Track jobs that another command submitted.

        `watched` means that the other command is still running, so submitting and cleaning up are left to it.
        """

    def poll(self) -> dict[str, JobStatus]:
        """Return the status of every submitted or adopted job by name, and submit held jobs that now have room.

        It may be called often: a launcher limits how often it asks the cluster. If the cluster does not answer, each
        job keeps its state and the error goes into its `detail`.
        """

    def cancel(self, only: str | None = None) -> None:
        """End the job named `only`, or else every job. Raises UsageError if the cluster cannot be told to."""

    def close(self, run: RunFolder) -> None:
        """Clean up as a command exits. If every job has ended, nothing of the run is left outside its folder."""


@runtime_checkable
class Remote(Protocol):
    """Extra methods of a launcher whose nodes share no files with this machine.

    This machine need not be able to run their images either.
    """

    def output_of(self, image: str, command: Sequence[str]) -> str:
        """Run a short command in an image on the cluster and return its output. Raises UsageError if it fails."""

    def trust(self, run: RunFolder) -> None:
        """Allow the launcher to start the helper pods that the run folder specifies, to fetch the run's files.

        Without this it only reads the jobs' states, because the folder may have come from someone else.
        """
