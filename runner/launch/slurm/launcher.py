"""Submits jobs to Slurm as the site's limits allow, and tracks them all with one query."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence

from runner.config.site import Site
from runner.errors import UsageError
from runner.launch.interface import JobStatus
from runner.launch.job_table import JobTable
from runner.launch.jobs import Job
from runner.launch.poll_backoff import SHORTEST_GAP_S, PollBackoff
from runner.launch.slurm import client, errors, job_query, script, states
from runner.launch.slurm.client import SlurmError
from runner.launch.slurm.cluster import SlurmCluster
from runner.launch.slurm.node_limiter import NodeLimiter
from runner.launch.slurm.output_wait import OutputWait
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit

_CAUSES_READ_FROM_FILES = ("finished", "no_worker", "unknown")  # these may change when late files appear
_LONGEST_GAP_S = 30.0
_CANCEL_WAIT_S = 60


class SlurmLauncher:
    """The `Launcher` for Slurm."""

    queues = True

    def __init__(self, site: Site) -> None:
        self._site = site.slurm
        self._cluster = SlurmCluster(self._site)
        self._table = JobTable()
        self._dependencies: dict[str, list[str]] = {}  # by job name: the jobs that it must wait for
        self._node_limiter = NodeLimiter(self._site.max_nodes)
        self._backoff = PollBackoff(_LONGEST_GAP_S)
        self._output_wait = OutputWait(self._site.late_files)

    def gpus(self) -> int:
        """Count the GPUs of the partition's largest node."""
        return self._cluster.gpus()

    def time_limit_s(self) -> float:
        """Return the lower of the site's and the partition's time limits."""
        return 60 * self._cluster.time_limit_minutes

    def overlaps_steps(self) -> bool:
        """Tell whether `srun --overlap` shares all that a job has."""
        return self._cluster.overlaps_steps

    def check(self, jobs: Collection[Job]) -> None:
        """Raise UsageError if a job does not fit the partition, or if sbatch would reject it."""
        self._cluster.check(jobs)

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        """Render each job's batch script, with placeholders for the ids of the jobs that it waits for."""
        node_limiter = NodeLimiter(self._site.max_nodes)
        texts = []
        for job in jobs:
            after = [f"ID_OF_JOB_{name}" for name in node_limiter.place(job)]
            texts.append(script.preview(job, self._site, self._cluster.time_limit_minutes, after))
        return texts

    def submit(self, job: Job) -> None:
        """Submit the job now, or hold it if the queue is full or an earlier job is held."""
        self._dependencies[job.name] = self._node_limiter.place(job)
        self._table.hold(job)
        if len(self._table.held) == 1:
            self._submit_held()

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        """Track jobs that another command submitted. They count as queued until the next poll."""
        self._table.watched = watched
        for job in jobs:
            client.require("squeue")
            self._node_limiter.place(job)
            self._table.add(job, JobStatus("queued", script.submitted_id(job) or ""))

    def poll(self) -> dict[str, JobStatus]:
        """Return every job's status. If a poll is due, first ask Slurm and submit held jobs."""
        if self._backoff.is_due():
            before = dict(self._table.statuses)
            self._update_statuses()
            self._submit_held()
            self._backoff.record_poll(changed=self._table.statuses != before)
        return dict(self._table.statuses)

    def cancel(self, only: str | None = None) -> None:
        """Run scancel on the job named `only`, or else on every job, and wait a while for them to end."""
        self._table.cancel_held(only)
        deadline = time.monotonic() + _CANCEL_WAIT_S
        ids = self._query_live_ids(only)
        if not ids:
            return
        try:
            client.run("scancel", *ids)
        except SlurmError as error:
            raise UsageError(f"The jobs were not cancelled ({error}). Try `scancel {' '.join(ids)}`.") from None
        while self._query_live_ids(only) and time.monotonic() < deadline:
            time.sleep(SHORTEST_GAP_S)

    def close(self, run: RunFolder) -> None:
        """Do nothing: Slurm keeps nothing of a job that has ended."""

    def _query_live_ids(self, only: str | None) -> list[str]:
        self._update_statuses()
        statuses = [self._table.statuses[name] for name in self._table.live(only)]
        return [status.id for status in statuses if status.id]

    def _submit_held(self) -> None:
        """Submit held jobs in order, up to the first that has to stay held."""
        for name in list(self._table.held):
            status = self._try_to_submit(self._table.jobs[name])
            self._table.statuses[name] = status
            if status.state == "held":
                return
            self._table.held.remove(name)
            self._backoff.record_poll(changed=True)

    def _try_to_submit(self, job: Job) -> JobStatus:
        statuses = self._table.statuses
        live = self._table.live()
        if self._site.max_jobs and len(live) >= self._site.max_jobs:
            return JobStatus("held", detail=f"site.slurm.max_jobs is {self._site.max_jobs}")
        after_ids = [statuses[name].id for name in self._dependencies[job.name] if name in live]
        try:
            if errors.is_unanswered(statuses[job.name].detail):  # Slurm may have accepted the last try after all
                client.run("scancel", f"--name={job.label}", f"--user={os.getuid()}")
            return JobStatus("queued", script.submit(job, self._site, self._cluster.time_limit_minutes, after_ids))
        except SlurmError as error:
            if errors.is_queue_full(str(error)) or errors.is_unanswered(str(error)):
                return JobStatus("held", detail=f"Slurm takes no more jobs for now ({error})")
            return JobStatus("ended", job_exit=JobExit(cause="impossible", detail=errors.rejection_message(job, error)))

    def _update_statuses(self) -> None:
        statuses = self._table.statuses
        live = self._table.live()
        if not live:
            return
        labels = [self._table.jobs[name].label for name in live]
        known_ids = {statuses[name].id for name in live if statuses[name].id}
        try:
            rows = job_query.fetch_rows(labels, known_ids)
        except SlurmError as error:  # an outage must never be taken for the end of a job
            for name in live:
                statuses[name] = JobStatus(statuses[name].state, statuses[name].id, f"Slurm does not answer ({error})")
            return
        for name in live:
            statuses[name] = self._new_status(self._table.jobs[name], statuses[name], rows)

    def _new_status(self, job: Job, previous: JobStatus, rows: list[states.Row]) -> JobStatus:
        row = job_query.find_row(rows, job.label, previous.id)
        if row and not row.is_final:
            return states.status_of_live_job(row)
        if not previous.id:
            return self._table.status_if_never_submitted()

        state = row.state if row else None
        job_exit = states.exit_of_ended_job(job, state)
        seen_running = previous.state == "running"
        forgotten_since_last_poll = state is None and seen_running and job_exit.cause in _CAUSES_READ_FROM_FILES
        may_have_completed = state == "COMPLETED" or forgotten_since_last_poll
        if may_have_completed and self._output_wait.should_wait(job, seen_running):
            self._backoff.reset()
            return JobStatus("running", previous.id, "it has ended, and its files have yet to appear here")
        return JobStatus("ended", previous.id, job_exit=job_exit)
