"""The jobs of a run as any command can see them, with or without a controller at work."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from runner.config.site import Site
from runner.errors import UsageError
from runner.launch import jobs as job_files
from runner.launch.interface import JobStatus, Remote
from runner.launch.registry import LAUNCHERS
from runner.scheduler.job_cleanup import record_exit, unended
from runner.store.folder import RunFolder


class JobInspector:
    """Looks at a run's jobs from a command that did not submit them. Use it as a context manager.

    `watched` says whether a controller is at work on the run. With `trusting`, the launcher may start what the folder
    says is needed to fetch the run's files.
    """

    def __init__(self, run: RunFolder, trusting: bool = False) -> None:
        jobs = unended(run)
        all_jobs = job_files.read_all(run)
        self.watched = run.is_owned()  # asked second, so that a controller's newest job never looks abandoned
        self.jobs = {job.name: job for job in jobs}
        self.job_statuses: dict[str, JobStatus] = {}
        self.launcher = LAUNCHERS[all_jobs[-1].launcher if all_jobs else "local"](Site())
        if trusting and isinstance(self.launcher, Remote):
            self.launcher.trust(run)
        self.launcher.adopt(jobs, self.watched)
        self._run = run

    def __enter__(self) -> JobInspector:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(UsageError), self._run.owned(wait=False):  # or a controller has taken the run up
            self.launcher.close(self._run)

    def live(self) -> dict[str, JobStatus]:
        """Polls the jobs, records the exits of those that have ended, and returns the others by name."""
        self.job_statuses = self.launcher.poll()
        for name, job_status in list(self.job_statuses.items()):
            if job_status.job_exit and job_status.state != "ended" and not self.watched:  # it would wait for ever
                with contextlib.suppress(UsageError):  # someone else's job
                    self.launcher.cancel(name)
                    job_status = self.job_statuses[name] = replace(job_status, state="ended")
            if job_status.id:  # what has none may yet be submitted, by a controller whose lock this machine cannot see
                record_exit(self.jobs[name], job_status)
        return {name: job_status for name, job_status in self.job_statuses.items() if job_status.state != "ended"}
