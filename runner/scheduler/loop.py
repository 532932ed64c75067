"""Launches round after round until nothing more is wanted."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from runner.errors import UsageError
from runner.judge import timed_runs
from runner.judge.verdict import Verdict
from runner.launch import jobs as job_files
from runner.launch.jobs import Job
from runner.protocol.files import has_entry
from runner.protocol.layout import STARTED_FILE
from runner.scheduler import forecast, input_cache, pending
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.job_cleanup import clean_up, record_exit, unended
from runner.scheduler.job_monitor import JobMonitor, StoppedError
from runner.scheduler.result_cache import ResultCache
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Evidence
from runner.store.job_exit import JobExit

Want = Callable[[Evidence], list[TaskRequest]]
_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, dispatcher: Dispatcher, watch: JobMonitor, judge: Callable[[Evidence], Verdict]) -> None:
        self._dispatcher, self._monitor, self._judge = dispatcher, watch, judge
        self._run, self._manifest, self._launcher = dispatcher.run, dispatcher.manifest, watch.launcher
        self._results = ResultCache(dispatcher)
        self._tries = Counter[tuple[str, str]]()
        self._inherited = unended(self._run)
        self._launcher.adopt(self._inherited, watched=False)
        self._earlier = self._evidence()

    def run(self) -> None:
        if live := self._still_live():
            self._await("Waiting for jobs that were submitted earlier", live, ours=False)
        while self._round("Checking stacks and making inputs", self._setup_tasks) or self._train():
            pass
        self._clear_up()
        self._run.remove_partial_files()
        evidence = self._evidence()
        wrong = {
            cell.id for cell in self._judge(evidence).cells if any(one.stack == "baseline" for one in cell.findings)
        }
        with _caching():
            self._results.keep(evidence, wrong)

    def _train(self) -> bool:
        if self._setup_tasks(self._evidence()):
            return False
        with _caching():
            input_cache.keep(self._run, self._manifest)
        return (
            self._round("Training", self._measurements)
            or self._round("Running again, to see what repeats", self._reruns)
            or self._round("Confirming from a cold start", self._confirmations)
            or self._round("Timing", self._timings)
        )

    def submit_ahead(self) -> list[Job]:
        """All that can be known to be needed, without waiting for any of it. Returns the jobs that are live."""
        evidence, live = self._evidence(), self._still_live()
        taken = {(one.parts[-3], one.parts[-2]): job.name for job in live for one in job.attempts()}

        def submit(orders: list[TaskRequest], after: Sequence[str] = ()) -> list[Job]:
            return self._submit([one for one in orders if (one.stack, one.task) not in taken], evidence, after)

        setup, evidence = self._setup_tasks(evidence), self._evidence()
        first = submit(setup)
        awaited = {*(job.name for job in first), *(taken.get((one.stack, one.task), "") for one in setup)} - {""}
        if setup:
            evidence = forecast.evidence(self._manifest, evidence, self._dispatcher.settings.site)
        measurements = self._measurements(evidence)
        if measurements or setup:
            then = submit(measurements, sorted(awaited))
            timings = pending.first_timings(self._manifest, evidence, self._dispatcher.settings.timing.repeats)
            then += submit(timings, [job.name for job in (*live, *first, *then) if not job.timed])
        else:
            then = submit(self._reruns(evidence) or self._confirmations(evidence) or self._timings(evidence))
        job_statuses = self._launcher.poll()
        for job in (*first, *then):
            if (job_exit := job_statuses[job.name].job_exit) and job_exit.cause == "impossible":
                raise UsageError(f"Job {job.name} {job_exit}.")
        return [*live, *first, *then]

    def _evidence(self) -> Evidence:
        return self._monitor.collector.evidence()

    def _setup_tasks(self, evidence: Evidence) -> list[TaskRequest]:
        if self._dispatcher.settings.cache and input_cache.restore(self._run, self._manifest):
            evidence = self._evidence()
        return pending.setup_tasks(self._manifest, evidence, self._earlier)

    def _measurements(self, evidence: Evidence) -> list[TaskRequest]:
        while self._results.restore(orders := pending.measurements(self._manifest, evidence), evidence):
            evidence = replace(evidence, attempts=evidence.attempts | self._evidence().attempts)
        return orders

    def _timings(self, evidence: Evidence) -> list[TaskRequest]:
        return pending.timings(self._manifest, evidence, self._judge(evidence)) if self._manifest.plan.timed else []

    def _reruns(self, evidence: Evidence) -> list[TaskRequest]:
        orders = pending.reruns(self._manifest, evidence, self._judge(evidence))
        for order in orders:
            if evidence.of(order.stack, order.task)[-1].status not in ("lost", "unusable"):
                del self._tries[
                    _tried(order.stack, order.task)
                ]  # it ended, so this run of it starts with all its tries
        return orders

    def _confirmations(self, evidence: Evidence) -> list[TaskRequest]:
        confirms = self._dispatcher.settings.confirm
        return pending.confirmations(self._manifest, evidence, self._judge(evidence)) if confirms else []

    def _still_live(self) -> list[Job]:
        job_statuses = self._launcher.poll()
        for job in self._inherited:
            record_exit(job, job_statuses[job.name])
        self._clear_up()
        return [job for job in self._inherited if job_statuses[job.name].state != "ended"]

    def _clear_up(self) -> None:
        """A job's secrets are not stored, so whoever noted its ending may not have known them."""
        variables = [self._dispatcher.variables(stack.name) for stack in self._manifest.stacks]
        for job in job_files.stored(self._run):
            if JobExit.read(job.folder):
                clean_up(job, variables)

    def _round(self, title: str, want: Want) -> bool:
        """Whether there was anything to launch."""
        evidence, allowed, orders = self._evidence(), self._dispatcher.settings.tries, []
        asked = want(evidence)
        self._tries.update({_tried(order.stack, order.task) for order in asked})
        for order in asked:
            tries = self._tries[_tried(order.stack, order.task)]
            if tries <= allowed + order.cold:
                # The last try is cold: a stack that kills its warm parent then shows as the crash that it is.
                orders.append(replace(order, cold=True) if tries == allowed > 1 else order)
        if not orders:
            return False

        jobs = self._submit(orders, evidence)
        self._await(title, jobs, ours=True)
        attempts = {folder: self._monitor.collector.attempt(folder) for job in jobs for folder in job.attempts()}
        if any(attempt.status != "lost" for attempt in attempts.values()):
            # While the run gets on, a task that its job never reached has not had its try.
            begun = {_tried(one.stack, one.task) for at, one in attempts.items() if has_entry(at, STARTED_FILE)}
            self._tries.subtract({_tried(one.stack, one.task) for one in attempts.values()} - begun)
        return True

    def _submit(self, orders: list[TaskRequest], evidence: Evidence, after: Sequence[str] = ()) -> list[Job]:
        jobs = []
        for packed in self._dispatcher.pack(orders, evidence, self._launcher.time_limit_s()):
            if self._run.is_asked_to_stop():
                raise StoppedError
            jobs.append(self._dispatcher.write(packed, evidence, after))
            self._launcher.submit(jobs[-1])
        return jobs

    def _await(self, title: str, jobs: list[Job], ours: bool) -> None:
        """A site that has never started the worker is set up wrongly. Later, one job's trouble is that job's alone.

        What stopped an earlier command's job may have been mended since.
        """
        for job, job_exit in self._monitor.until_ended(title, jobs):
            hopeless = ours and job_exit.cause in ("impossible", "no_worker")
            if hopeless and not any(self._run.path.glob(f"jobs/*/*.{STARTED_FILE}")):
                hint = f"\nIts logs are in {job.folder}. `doctor` checks the site." * (job_exit.cause == "no_worker")
                raise UsageError(f"Job {job.name} {job_exit}{hint or '.'}")


@contextlib.contextmanager
def _caching() -> Iterator[None]:
    """A cache that cannot be written must not cost the verdict."""
    try:
        yield
    except (OSError, ValueError, UsageError) as error:
        _log.warning(f"warning: not kept for later runs. {error}")


def _tried(stack: str, task: str) -> tuple[str, str]:
    """The halves of a pair of timed runs share their tries, since they must be run alike."""
    return "" if timed_runs.is_one(f"{stack}/{task}") else stack, task
