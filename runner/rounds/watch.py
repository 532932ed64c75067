"""Follows jobs to their ends, and keeps each ending in the run folder."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from runner.errors import UsageError
from runner.launch import jobs as job_files
from runner.launch.interface import Launcher, Standing
from runner.launch.jobs import Job
from runner.launch.registry import LAUNCHERS
from runner.plan.site import Site
from runner.store.attempt import Attempt
from runner.store.collect import Collector
from runner.store.ending import Ending
from runner.store.folder import RunFolder, holds
from runner.worker import secrets
from runner.worker.protocol import RESULT_FILE

_POLL_S = {False: 0.1, True: 1.0}  # by whether the jobs are elsewhere, and the folder on a shared file system
_LOOKED_AT = 4  # a job's tasks end in order, but for one that each requeue cuts off


class StoppedError(Exception):
    """`cancel` was run from another shell."""


class Observer(Protocol):
    def round_begins(self, title: str, tasks: int) -> None: ...

    def attempt_ends(self, attempt: Attempt) -> None: ...

    def job_changes(self, job: Job, standing: Standing) -> None: ...


def unended(run: RunFolder) -> list[Job]:
    return [job for job in job_files.stored(run) if Ending.read(job.folder) is None]


def note_ending(job: Job, standing: Standing) -> None:
    if standing.state != "ended" or standing.ending is None or Ending.read(job.folder):
        return
    with contextlib.suppress(PermissionError):  # someone else's run
        # The worker blots out only the logs of ranks that it saw end.
        cut_off = [log for one in job.attempts() if not holds(one, RESULT_FILE) for log in one.rglob("rank-*.log")]
        for log in (*job.folder.glob("*.log"), *job.folder.glob("*.out"), *cut_off):
            for variables in (os.environ, *(turn.secrets for turn in job.turns)):
                secrets.blot(log, variables)
        standing.ending.model_copy(update={"id": standing.id}).write(job.folder)


def cancel(run: RunFolder, launcher: Launcher) -> None:
    launcher.cancel()
    standings = launcher.poll()
    for job in unended(run):
        if job.name in standings:
            note_ending(job, standings[job.name])


class Onlooker:
    """The jobs of a run as any command can see them, with or without a controller at work."""

    def __init__(self, run: RunFolder) -> None:
        jobs, every = unended(run), job_files.stored(run)
        self.watched = run.is_owned()  # asked second, so that a controller's newest job never looks abandoned
        self.jobs = {job.name: job for job in jobs}
        self.launcher = LAUNCHERS[every[-1].launcher if every else "local"](Site())
        self.launcher.adopt(jobs, self.watched)
        self._run = run

    def __enter__(self) -> Onlooker:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(UsageError), self._run.owned(wait=False):  # or a controller has taken the run up
            self.launcher.close(self._run)

    def live(self) -> dict[str, Standing]:
        standings = self.launcher.poll()
        for name, standing in list(standings.items()):
            if standing.ending and standing.state != "ended" and not self.watched:  # it would wait for ever
                with contextlib.suppress(UsageError):  # someone else's job
                    self.launcher.cancel(name)
                    standing = standings[name] = replace(standing, state="ended")
            if standing.id:  # what has none may yet be submitted, by a controller whose lock this machine cannot see
                note_ending(self.jobs[name], standing)
        return {name: standing for name, standing in standings.items() if standing.state != "ended"}


@dataclass(frozen=True)
class Watch:
    run: RunFolder
    launcher: Launcher
    collector: Collector
    observer: Observer

    def until_ended(self, title: str, jobs: Sequence[Job]) -> Iterator[tuple[Job, Ending]]:
        """Each job as it ends. One that can never start is cancelled."""
        awaited = {job.name: [one for one in job.attempts() if not holds(one, RESULT_FILE)] for job in jobs}
        self.observer.round_begins(title, sum(map(len, awaited.values())))
        seen: dict[str, Standing] = {}
        while awaited:
            standings = self.launcher.poll()
            if self.run.is_asked_to_stop():
                raise StoppedError
            for job in [job for job in jobs if job.name in awaited]:
                standing = standings[job.name]
                if standing.ending and standing.state != "ended":  # it would wait for ever
                    self.launcher.cancel(job.name)
                    standing = replace(standing, state="ended")
                note_ending(job, standing)
                if standing.state in ("running", "ended"):
                    for folder in awaited[job.name][: None if standing.state == "ended" else _LOOKED_AT]:
                        if standing.state == "ended" or holds(folder, RESULT_FILE):
                            awaited[job.name].remove(folder)
                            self.observer.attempt_ends(self.collector.attempt(folder))
                if seen.get(job.name) != standing:
                    seen[job.name] = standing
                    self.observer.job_changes(job, standing)
                if standing.ending:
                    del awaited[job.name]
                    yield job, standing.ending
            time.sleep(_POLL_S[self.launcher.queues] * bool(awaited))
