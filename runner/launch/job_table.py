"""The bookkeeping that the Slurm and Kubernetes launchers share."""

from __future__ import annotations

from dataclasses import dataclass, field

from runner.launch.interface import JobStatus
from runner.launch.jobs import Job
from runner.store.job_exit import JobExit

_NOT_SUBMITTED = JobStatus("ended", job_exit=JobExit(cause="not_submitted"))


@dataclass
class JobTable:
    """A launcher's jobs and their last known statuses, by job name.

    Attributes:
        held: The jobs that this launcher has still to submit, in order.
        watched: Another running command owns the adopted jobs.
    """

    jobs: dict[str, Job] = field(default_factory=dict)
    statuses: dict[str, JobStatus] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)
    watched: bool = False

    def add(self, job: Job, status: JobStatus) -> None:
        """Start tracking a job."""
        self.jobs[job.name] = job
        self.statuses[job.name] = status

    def hold(self, job: Job) -> None:
        """Add a job to the end of those that wait to be submitted."""
        self.add(job, JobStatus("held", detail="an earlier job is held"))
        self.held.append(job.name)

    def cancel_held(self, only: str | None) -> None:
        """Give up the held job named `only`, or else every held job."""
        for name in list(self.held):
            if only in (None, name):
                self.statuses[name] = _NOT_SUBMITTED
                self.held.remove(name)

    def live(self, only: str | None = None) -> list[str]:
        """Name the jobs that may be on the cluster: neither ended nor held here. `only` narrows it to one job."""
        unended = [name for name, status in self.statuses.items() if status.state != "ended"]
        return [name for name in unended if name not in self.held and only in (None, name)]

    def status_if_never_submitted(self) -> JobStatus:
        """Return the status of a job that the cluster has not seen. Only an owner that still runs can submit it."""
        return JobStatus("held") if self.watched else _NOT_SUBMITTED
