"""Follows a controller's jobs until they end."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from runner.launch.interface import JobStatus, Launcher
from runner.launch.jobs import Job
from runner.protocol.files import has_entry
from runner.protocol.layout import RESULT_FILE
from runner.scheduler.job_cleanup import record_exit
from runner.store.attempt import Attempt
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit

_POLL_LOCAL_S = 0.1
_POLL_CLUSTER_S = 1.0  # the run folder may be on a shared file system
_ATTEMPTS_CHECKED = 4  # of a running job. Its tasks end in order, except for one that each requeue cuts off


class StoppedError(Exception):
    """`cancel` was run from another shell."""


class Observer(Protocol):
    """Is told of progress, in order to show it."""

    def round_begins(self, title: str, tasks: int) -> None:
        """That many tasks are now awaited."""

    def attempt_ends(self, attempt: Attempt) -> None:
        """An attempt has written its result, or its job has ended without one."""

    def job_changes(self, job: Job, job_status: JobStatus) -> None:
        """A job is seen for the first time, or its status has changed."""


@dataclass(frozen=True)
class JobMonitor:
    """Polls a launcher, records how each job ends, and tells an observer."""

    run: RunFolder
    launcher: Launcher
    collector: Collector
    observer: Observer

    def until_ended(self, title: str, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobExit]]:
        """Gives each job as it ends, and cancels one that can never start. Raises `StoppedError`."""
        awaited = {}  # by job, its attempts that have no result yet
        for job in jobs:
            awaited[job.name] = [folder for folder in job.attempts() if not has_entry(folder, RESULT_FILE)]
        self.observer.round_begins(title, sum(map(len, awaited.values())))
        last_statuses: dict[str, JobStatus] = {}
        while awaited:
            statuses = self.launcher.poll()
            if self.run.is_asked_to_stop():
                raise StoppedError
            for job in [job for job in jobs if job.name in awaited]:
                status = statuses[job.name]
                if status.job_exit and status.state != "ended":  # it would wait for ever
                    self.launcher.cancel(job.name)
                    status = replace(status, state="ended")
                record_exit(job, status)
                self._report_attempts(awaited[job.name], status)
                if last_statuses.get(job.name) != status:
                    last_statuses[job.name] = status
                    self.observer.job_changes(job, status)
                if status.job_exit:
                    del awaited[job.name]
                    yield job, status.job_exit
            if awaited:
                time.sleep(_POLL_CLUSTER_S if self.launcher.queues else _POLL_LOCAL_S)

    def _report_attempts(self, awaited: list[Path], status: JobStatus) -> None:
        """Takes those that have ended out of the list."""
        ended = []
        if status.state == "ended":
            ended = list(awaited)
        elif status.state == "running":
            ended = [folder for folder in awaited[:_ATTEMPTS_CHECKED] if has_entry(folder, RESULT_FILE)]
        for folder in ended:
            awaited.remove(folder)
            self.observer.attempt_ends(self.collector.attempt(folder))
