"""Submits jobs and follows them. A job counts as ended only once its files are back in the run's folder."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from runner.config.site import Site
from runner.errors import UsageError
from runner.launch import jobs as job_files
from runner.launch.interface import JobStatus
from runner.launch.job_table import JobTable
from runner.launch.jobs import Job
from runner.launch.k8s import api, helper_jobs, manifests, preflight
from runner.launch.k8s.errors import ClusterError, RefusedError, UnavailableError
from runner.launch.k8s.in_pod import gate
from runner.launch.k8s.run_resources import MANIFEST, RunLocation, RunResources
from runner.launch.k8s.tracker import ClusterSnapshot, JobTracker
from runner.launch.poll_backoff import PollBackoff
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit

_LONGEST_GAP_S = 2.0  # a deleted pod says why only during its few seconds of grace
_UNTRUSTED = "it was submitted from elsewhere, so only the run's own command, or `cancel`, fetches its files"
_log = logging.getLogger(__name__)


class KubernetesLauncher:
    """The `Launcher` for Kubernetes. It is also a `Remote`."""

    queues = True

    def __init__(self, site: Site) -> None:
        self._site = site
        self._table = JobTable()
        self._cancelled: set[str] = set()
        self._has_submitted = False
        self._resources: RunResources | None = None  # None while the run has nothing on a cluster
        self._tracker = JobTracker(site.k8s.autoscales)
        self._backoff = PollBackoff(_LONGEST_GAP_S)

    def gpus(self) -> int:
        """Count the GPUs of the largest node that the site's pods may use."""
        return preflight.gpus(self._site.k8s)

    def time_limit_s(self) -> float:
        """Return the site's time limit."""
        return 60 * self._site.k8s.time_limit

    def overlaps_steps(self) -> bool:
        """Kubernetes gives a GPU to one container at a time."""
        return False

    def check(self, jobs: Collection[Job]) -> None:
        """Raise UsageError if a job could never start, or if the run is still on another cluster."""
        preflight.check(self._site, jobs)
        if not jobs:
            return
        server = api.for_site(self._site.k8s)
        location = RunLocation.read(next(iter(jobs)).root)
        claim = server.get("persistentvolumeclaims", self._site.k8s.claim)
        if location is None:
            return
        if claim and location.claim_uid != claim["metadata"]["uid"]:
            raise UsageError(f"This run is still in {location.place}. Resume it there, or `cancel` it there first.")
        location.trust()  # the user has asked to resume this run

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        """Render each job's manifests as YAML."""
        site = self._site.k8s
        if any(job.placement.on_gpus for job in jobs):
            with contextlib.suppress(UsageError):  # a plan can be made without the cluster
                site = preflight.with_gpu_resource(site)
        return [manifests.text(job, site, os.environ) for job in jobs]

    def output_of(self, image: str, command: Sequence[str]) -> str:
        """Run a short command in an image on the cluster, and return its output."""
        return helper_jobs.output_of(api.for_site(self._site.k8s), self._site.k8s, image, command)

    def trust(self, run: RunFolder) -> None:
        """Allow the helper pods that the run's cluster.json specifies."""
        if location := RunLocation.read(run.path):
            location.trust()

    def submit(self, job: Job) -> None:
        """Copy the job's files and create its Job, or hold it if the cluster is busy or an earlier job is held."""
        if self._resources is None or not self._has_submitted:  # an adopted run's site may have been corrected since
            site = preflight.with_gpu_resource(self._site.k8s)
            self._resources = RunResources(job.root, RunLocation.for_job(job, site))
            self._has_submitted = True
        self._table.hold(job)
        if len(self._table.held) == 1:
            self._submit_held(self._resources)

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        """Track jobs that another command submitted, on the cluster that the run's cluster.json names."""
        self._table.watched = watched
        for job in jobs:
            if self._resources is None and (location := RunLocation.read(job.root)):
                self._resources = RunResources(job.root, location)
                self._tracker = JobTracker(location.site.autoscales)
            if self._resources:
                status = JobStatus("queued", _submitted_id(job))
            elif _submitted_id(job):
                status = JobStatus("ended", job.label, job_exit=JobExit(cause="unknown"))
            else:
                status = self._table.status_if_never_submitted()
            self._table.add(job, status)

    def poll(self) -> dict[str, JobStatus]:
        """Return every job's status. If a poll is due, first submit held jobs, ask the cluster and fetch files."""
        statuses = self._table.statuses
        if self._resources and self._backoff.is_due():
            before = dict(statuses)
            self._submit_held(self._resources)
            try:
                self._update_statuses(self._resources)
            except ClusterError as error:  # an outage must never be taken for the end of a job
                for name in self._table.live():
                    statuses[name] = replace(statuses[name], detail=_without_full_stop(error), job_exit=None)
            self._backoff.record_poll(changed=statuses != before)
        return dict(statuses)

    def cancel(self, only: str | None = None) -> None:
        """Delete the Job named `only`, or else every Job, and wait for the pods to go."""
        self._table.cancel_held(only)
        names = self._table.live(only)
        if self._resources is None or not names:
            return
        # Later jobs go first, or deleting the job that they wait for would let them start.
        labels = [self._table.jobs[name].label for name in reversed(names)]
        for label in labels:
            self._resources.delete_job(label)
        self._resources.wait_until_pods_gone(f"{gate.JOB} in ({','.join(labels)})")
        self._cancelled.update(names)
        self._update_statuses(self._resources)

    def close(self, run: RunFolder) -> None:
        """Remove the run from the cluster if every job has ended, and otherwise leave it to go on alone."""
        if self._table.watched:
            return
        try:
            location = RunLocation.read(run.path)
            resources = self._resources
            if resources is None and location:
                resources = RunResources(run.path, location)
            if resources is None or not self._may_act(resources):
                return
            has_unended = any(
                JobExit.read(job.folder) is None and _submitted_id(job) for job in job_files.read_all(run)
            )
            if has_unended or self._table.live():
                resources.detach()
            else:
                resources.delete_everything()
        except UsageError as error:
            _log.warning(f"warning: the cluster could not be tidied; `cancel` on this run tries again. {error}")

    def _may_act(self, resources: RunResources) -> bool:
        return self._has_submitted or resources.location.is_trusted()

    def _submit_held(self, resources: RunResources) -> None:
        """Submit held jobs in order, up to the first that has to stay held."""
        table = self._table
        for name in list(table.held):
            try:
                table.statuses[name] = _try_to_submit(table.jobs[name], resources)
            except KeyboardInterrupt:  # give them all up, or the next poll would begin a long copy again
                table.statuses.update(dict.fromkeys(table.held, table.status_if_never_submitted()))
                table.held.clear()
                raise
            if table.statuses[name].state == "held":
                return
            table.held.remove(name)
            self._backoff.reset()

    def _update_statuses(self, resources: RunResources) -> None:
        snapshot = resources.snapshot()
        if not self._table.watched and self._may_act(resources):
            patches = gate.releases(snapshot.jobs, snapshot.pods)
            for label, patch in patches.items():
                resources.api.patch("jobs", label, patch)
            if patches:
                snapshot = resources.snapshot()
            self._delete_ended_jobs(snapshot, resources)
        jobs = [self._table.jobs[name] for name in self._table.live()]
        live_statuses = [self._tracker.live_status(job, snapshot) for job in jobs]
        for job, live_status in zip(jobs, live_statuses, strict=True):
            self._table.statuses[job.name] = self._new_status(job, live_status, snapshot, resources)

    def _delete_ended_jobs(self, snapshot: ClusterSnapshot, resources: RunResources) -> None:
        """Only those that an earlier poll found ended, so each job exit is on disk before the cluster forgets it."""
        for name, status in self._table.statuses.items():
            job = self._table.jobs[name]
            if status.state == "ended" and gate.parts(job.label, snapshot.jobs):
                resources.delete_job(job.label)

    def _new_status(
        self, job: Job, live_status: JobStatus | None, snapshot: ClusterSnapshot, resources: RunResources
    ) -> JobStatus:
        """`live_status` is None if the job is over on the cluster."""
        if not snapshot.find_job(job) and not _submitted_id(job):
            return self._table.status_if_never_submitted()
        if self._table.watched:  # the other command fetches the files and records the job exit
            if recorded_exit := JobExit.read(job.folder):
                return JobStatus("ended", job.label, job_exit=recorded_exit)
            return live_status or JobStatus("running", job.label)
        if not self._may_act(resources):
            return replace(live_status, job_exit=None) if live_status else JobStatus("ended", job.label, _UNTRUSTED)
        if live_status is None:
            return self._fetch_ended_job(job, snapshot, resources)
        if live_status.state == "running":
            with contextlib.suppress(UsageError):  # the next poll tries again
                resources.fetch(job, ended=False)
        return live_status

    def _fetch_ended_job(self, job: Job, snapshot: ClusterSnapshot, resources: RunResources) -> JobStatus:
        try:
            resources.fetch(job, ended=True)
        except UsageError as error:
            return JobStatus("running", job.label, f"it has ended, and its files wait. {error}".rstrip("."))
        if job.name in self._cancelled:
            return JobStatus("ended", job.label, job_exit=JobExit(cause="cancelled"))
        return JobStatus("ended", job.label, job_exit=self._tracker.job_exit(job, snapshot))


def _try_to_submit(job: Job, resources: RunResources) -> JobStatus:
    try:
        resources.submit(job)
    except UsageError as error:
        quota_full = isinstance(error, RefusedError) and preflight.is_quota_full(error)
        if quota_full or isinstance(error, UnavailableError):
            return JobStatus("held", detail=_without_full_stop(error))
        return JobStatus("ended", job_exit=JobExit(cause="impossible", detail=_without_full_stop(error)))
    return JobStatus("queued", job.label)


def _submitted_id(job: Job) -> str:
    return job.label if (job.folder / MANIFEST).exists() else ""


def _without_full_stop(error: Exception) -> str:
    return str(error).rstrip(".")
