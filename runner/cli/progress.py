"""A live bar with an ETA in a terminal, and plain lines in a log."""

from __future__ import annotations

import sys
import time

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from runner.cli.console import console_on, say
from runner.launch.interface import JobStatus
from runner.launch.jobs import Job
from runner.store.attempt import Attempt
from runner.store.collect import CUT_OFF


class RoundProgress:
    """Shows the progress that a `JobMonitor` reports. With `queues`, it also prints each job's status."""

    def __init__(self, queues: bool = False) -> None:
        self._queues = queues
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[eta]}"),
            console=console_on(sys.stderr),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._done = self._total = 0
        self._began = 0.0
        self._running = False

    def __enter__(self) -> RoundProgress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def round_begins(self, title: str, tasks: int) -> None:
        """Starts a new bar."""
        self._done = 0
        self._total = tasks
        self._began = time.monotonic()
        self._running = False
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._bar.add_task(title, total=tasks, eta="ETA -:--")
        if self._bar.disable:
            say(f"{title}: {tasks} to run")

    def job_changes(self, job: Job, job_status: JobStatus) -> None:
        """Prints the status of a job in a queue, or of any that ended badly."""
        if job_status.state == "running" and not self._done and not self._running:
            self._began = time.monotonic()  # a wait in the queue says nothing of the pace
        self._running |= job_status.state == "running"
        if self._queues or (job_status.job_exit and job_status.job_exit.cause != "finished"):
            self._print(f"Job {job.name}{f' ({job_status.id})' if job_status.id else ''} {job_status}")

    def _print(self, line: str) -> None:
        if self._bar.disable:
            say(line)
        else:
            self._bar.console.print(Text(line))

    def attempt_ends(self, attempt: Attempt) -> None:
        """Advances the bar. In a terminal, only an attempt that went wrong also gets a line."""
        self._done += 1
        # Over the whole round, since tasks end in bursts between the slow starts of job steps.
        left = round((time.monotonic() - self._began) / self._done * (self._total - self._done))
        eta = f"ETA {left // 60}:{left % 60:02}"
        self._bar.update(self._bar.task_ids[0], completed=self._done, eta=eta)
        if attempt.summary.startswith(CUT_OFF):  # the job's own line says it once for all
            return
        outcome = "ran" if attempt.status == "ok" else f"{attempt.status} ({attempt.summary.strip()[:160]})"
        line = " ".join(f"{attempt.stack} {attempt.task}: {outcome}".split())
        if self._bar.disable:
            say(f"  [{self._done}/{self._total}] {line} in {attempt.seconds:.1f} s, {eta}")
        elif attempt.status not in ("ok", "unsupported"):
            self._print(line)
