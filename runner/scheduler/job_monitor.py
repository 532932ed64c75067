"""Follows a controller's jobs to their ends."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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

_POLL_S = {False: 0.1, True: 1.0}  # by whether the jobs are elsewhere, and the folder on a shared file system
_LOOKED_AT = 4  # a job's tasks end in order, but for one that each requeue cuts off


class StoppedError(Exception):
    """`cancel` was run from another shell."""


class Observer(Protocol):
    def round_begins(self, title: str, tasks: int) -> None: ...

    def attempt_ends(self, attempt: Attempt) -> None: ...

    def job_changes(self, job: Job, job_status: JobStatus) -> None: ...


@dataclass(frozen=True)
class JobMonitor:
    run: RunFolder
    launcher: Launcher
    collector: Collector
    observer: Observer

    def until_ended(self, title: str, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobExit]]:
        """Each job as it ends. One that can never start is cancelled."""
        awaited = {job.name: [one for one in job.attempts() if not has_entry(one, RESULT_FILE)] for job in jobs}
        self.observer.round_begins(title, sum(map(len, awaited.values())))
        seen: dict[str, JobStatus] = {}
        while awaited:
            job_statuses = self.launcher.poll()
            if self.run.is_asked_to_stop():
                raise StoppedError
            for job in [job for job in jobs if job.name in awaited]:
                job_status = job_statuses[job.name]
                if job_status.job_exit and job_status.state != "ended":  # it would wait for ever
                    self.launcher.cancel(job.name)
                    job_status = replace(job_status, state="ended")
                record_exit(job, job_status)
                if job_status.state in ("running", "ended"):
                    for folder in awaited[job.name][: None if job_status.state == "ended" else _LOOKED_AT]:
                        if job_status.state == "ended" or has_entry(folder, RESULT_FILE):
                            awaited[job.name].remove(folder)
                            self.observer.attempt_ends(self.collector.attempt(folder))
                if seen.get(job.name) != job_status:
                    seen[job.name] = job_status
                    self.observer.job_changes(job, job_status)
                if job_status.job_exit:
                    del awaited[job.name]
                    yield job, job_status.job_exit
            time.sleep(_POLL_S[self.launcher.queues] * bool(awaited))
