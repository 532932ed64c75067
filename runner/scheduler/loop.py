"""Launches what is pending, waits for it, and looks again, until nothing is left. Each such pass is a round."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from runner.errors import UsageError
from runner.judge.verdict import Verdict
from runner.launch import jobs as job_files
from runner.launch.jobs import Job
from runner.protocol.files import has_entry
from runner.protocol.layout import STARTED_FILE
from runner.scheduler import forecast, input_cache, job_cleanup, pending, stages, timing
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.job_monitor import JobMonitor, StoppedError
from runner.scheduler.result_cache import ResultCache
from runner.scheduler.task_requests import TaskRequest
from runner.scheduler.tries import Tries
from runner.store.attempt import Evidence
from runner.store.folder import AttemptId
from runner.store.job_exit import JobExit

_log = logging.getLogger(__name__)


class Scheduler:
    """Takes one run as far as it can go. Creating it adopts the jobs that an earlier command left behind.

    Its methods raise `UsageError` if the run cannot go on, and `StoppedError` if it was cancelled from another shell.
    """

    def __init__(self, dispatcher: Dispatcher, monitor: JobMonitor, judge: Callable[[Evidence], Verdict]) -> None:
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._judge = judge
        self._run = dispatcher.run
        self._manifest = dispatcher.manifest
        self._launcher = monitor.launcher
        self._results = ResultCache(dispatcher)
        self._tries = Tries(dispatcher.settings.tries)
        self._inherited_jobs = job_cleanup.unended(self._run)
        self._launcher.adopt(self._inherited_jobs, watched=False)
        self._evidence_at_start = self._evidence()

    def run(self) -> None:
        """Runs every pending task, and returns when none is left or has a try left."""
        if live := self._live_inherited_jobs():
            self._wait("Waiting for jobs that were submitted earlier", live, submitted_now=False)
        launched = True
        while launched:
            launched = self._next_round()
        self._clean_up()
        self._run.remove_partial_files()
        self._cache_results()

    def submit_ahead(self) -> list[Job]:
        """Submits all that can be known to be needed, without waiting for any of it. Returns the jobs that are live."""
        evidence = self._evidence()
        live = self._live_inherited_jobs()
        job_of_task = {AttemptId.of(folder).stack_and_task: job.name for job in live for folder in job.attempts()}

        def submit(requests: list[TaskRequest], after: Sequence[str] = ()) -> list[Job]:
            new = [request for request in requests if (request.stack, request.task) not in job_of_task]
            return self._submit(new, evidence, after)

        setup = self._pending_setup(evidence)
        evidence = self._evidence()
        jobs = submit(setup)
        setup_jobs = {job.name for job in jobs}
        setup_jobs |= {job_of_task[key] for request in setup if (key := (request.stack, request.task)) in job_of_task}
        if setup:
            evidence = forecast.evidence(self._manifest, evidence, self._dispatcher.settings.site)

        measurements = self._pending_measurements(evidence)
        if setup or measurements:
            jobs += submit(measurements, after=sorted(setup_jobs))
            timings = timing.first(self._manifest, evidence, self._dispatcher.settings.timing.repeats)
            jobs += submit(timings, after=[job.name for job in (*live, *jobs) if not job.timed])
        else:
            _, requests = next(self._pending_stages(evidence), ("", []))
            jobs += submit(requests)

        statuses = self._launcher.poll()
        for job in jobs:
            job_exit = statuses[job.name].job_exit
            if job_exit and job_exit.cause == "impossible":
                raise UsageError(f"Job {job.name} {job_exit}.")
        return [*live, *jobs]

    def _next_round(self) -> bool:
        """Launches the first stage that has tasks pending, and says whether there was one."""
        if setup := self._pending_setup(self._evidence()):
            return self._launch("Checking stacks and making inputs", setup)
        with _cache_errors_as_warnings():
            input_cache.keep(self._run, self._manifest)
        if self._launch("Training", self._pending_measurements(self._evidence())):
            return True
        return any(self._launch(title, requests) for title, requests in self._pending_stages(self._evidence()))

    def _evidence(self) -> Evidence:
        return self._monitor.collector.evidence()

    def _pending_setup(self, evidence: Evidence) -> list[TaskRequest]:
        if self._dispatcher.settings.cache and input_cache.restore(self._run, self._manifest):
            evidence = self._evidence()
        return pending.setup_tasks(self._manifest, evidence, self._evidence_at_start)

    def _pending_measurements(self, evidence: Evidence) -> list[TaskRequest]:
        """A result from the cache can make other tasks pending, such as the reference of an fp16 cell."""
        while True:
            requests = pending.measurements(self._manifest, evidence)
            if not self._results.restore(requests, evidence):
                return requests
            evidence = replace(evidence, attempts=evidence.attempts | self._evidence().attempts)

    def _pending_stages(self, evidence: Evidence) -> Iterator[tuple[str, list[TaskRequest]]]:
        """The title and tasks of each stage after training that has any."""
        verdict = self._judge(evidence)
        optional = [stages.DIAGNOSIS] if self._dispatcher.settings.diagnose else []
        for stage in (*stages.AFTER_TRAINING, *optional):
            requests = stage.pending(self._manifest, evidence, verdict)
            for request in requests:
                if stage.renews_tries and evidence.of(request.stack, request.task)[-1].has_ended:
                    self._tries.renew(request)
            if requests:
                yield stage.title, requests

    def _launch(self, title: str, requests: list[TaskRequest]) -> bool:
        """Runs those that have a try left, and says whether there were any."""
        requests = self._tries.take(requests)
        if not requests:
            return False
        jobs = self._submit(requests, self._evidence())
        self._wait(title, jobs, submitted_now=True)
        attempts = {folder: self._monitor.collector.attempt(folder) for job in jobs for folder in job.attempts()}
        if any(attempt.status != "lost" for attempt in attempts.values()):  # or the run would never give up
            started = {folder for folder in attempts if has_entry(folder, STARTED_FILE)}
            self._tries.give_back(
                never_started=[attempts[folder] for folder in attempts.keys() - started],
                started=[attempts[folder] for folder in started],
            )
        return True

    def _submit(self, requests: list[TaskRequest], evidence: Evidence, after: Sequence[str] = ()) -> list[Job]:
        jobs = []
        for job_plan in self._dispatcher.pack(
            requests, evidence, self._launcher.time_limit_s(), self._launcher.overlaps_steps()
        ):
            if self._run.is_asked_to_stop():
                raise StoppedError
            job = self._dispatcher.write(job_plan, evidence, after)
            self._launcher.submit(job)
            jobs.append(job)
        return jobs

    def _wait(self, title: str, jobs: list[Job], submitted_now: bool) -> None:
        """Gives up if a job cannot start on a site that has never started the worker, since that is set up wrongly.

        An earlier command's job does not count, since what stopped it may have been mended.
        """
        for job, job_exit in self._monitor.until_ended(title, jobs):
            could_not_start = submitted_now and job_exit.cause in ("impossible", "no_worker")
            if not could_not_start or any(self._run.path.glob(f"jobs/*/*.{STARTED_FILE}")):
                continue
            if job_exit.cause == "no_worker":
                raise UsageError(f"Job {job.name} {job_exit}\nIts logs are in {job.folder}. `doctor` checks the site.")
            raise UsageError(f"Job {job.name} {job_exit}.")

    def _live_inherited_jobs(self) -> list[Job]:
        statuses = self._launcher.poll()
        for job in self._inherited_jobs:
            job_cleanup.record_exit(job, statuses[job.name])
        self._clean_up()
        return [job for job in self._inherited_jobs if statuses[job.name].state != "ended"]

    def _clean_up(self) -> None:
        """Cleans up after every job again, since whoever recorded its exit may not have known the secrets."""
        variables = [self._dispatcher.variables(stack.name) for stack in self._manifest.stacks]
        for job in job_files.read_all(self._run):
            if JobExit.read(job.folder):
                job_cleanup.clean_up(job, variables)

    def _cache_results(self) -> None:
        evidence = self._evidence()
        cells = self._judge(evidence).cells
        wrong = {cell.id for cell in cells if any(finding.stack == "baseline" for finding in cell.findings)}
        with _cache_errors_as_warnings():
            self._results.keep(evidence, wrong)


@contextlib.contextmanager
def _cache_errors_as_warnings() -> Iterator[None]:
    """A cache that cannot be written must not cost the verdict."""
    try:
        yield
    except (OSError, ValueError, UsageError) as error:
        _log.warning(f"warning: not kept for later runs. {error}")
