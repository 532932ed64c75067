"""Submits jobs and follows them. A job counts as ended only once its files are back in the run's folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from runner.config.site import Site
from runner.errors import UsageError
from runner.launch import jobs as job_files
from runner.launch.interface import JobStatus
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
_NOT_OURS = "it was submitted from elsewhere, so only the run's own command, or `cancel`, fetches its files"
_log = logging.getLogger(__name__)


class KubernetesLauncher:
    queues = True

    def __init__(self, site: Site) -> None:
        self._site = site
        self._jobs: dict[str, Job] = {}
        self._statuses: dict[str, JobStatus] = {}
        self._held: list[str] = []  # ours to submit
        self._cancelled: set[str] = set()
        self._watched = self._has_submitted = False
        self._resources: RunResources | None = None
        self._tracker, self._backoff = JobTracker(site.k8s.autoscales), PollBackoff(_LONGEST_GAP_S)

    def gpus(self) -> int:
        return preflight.gpus(self._site.k8s)

    def time_limit_s(self) -> float:
        return 60 * self._site.k8s.time_limit

    def check(self, jobs: Collection[Job]) -> None:
        preflight.check(self._site, jobs)
        for job in list(jobs)[:1]:
            server, there = api.of(self._site.k8s), RunLocation.read(job.root)
            claim = server.get("persistentvolumeclaims", self._site.k8s.claim)
            if there and claim and there.claim_uid != claim["metadata"]["uid"]:
                raise UsageError(f"This run is still in {there.place}. Carry it on there, or `cancel` it there first.")
            if there:  # the user has asked to carry this run on
                there.trust()

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        return [manifests.text(job, self._site.k8s, os.environ) for job in jobs]

    def output_of(self, image: str, command: Sequence[str]) -> str:
        """Of a short command, in an image that this machine need not be able to run."""
        return helper_jobs.output_of(api.of(self._site.k8s), self._site.k8s, image, command)

    def trust(self, run: RunFolder) -> None:
        if address := RunLocation.read(run.path):
            address.trust()

    def submit(self, job: Job) -> None:
        if self._resources is None or not self._has_submitted:  # an adopted run's site may have been mended since
            self._resources, self._has_submitted = RunResources(job.root, RunLocation.of(job, self._site.k8s)), True
        self._jobs[job.name], self._statuses[job.name] = job, JobStatus("held", detail="an earlier job is held")
        self._held.append(job.name)
        if len(self._held) == 1:
            self._submit_held(self._resources)

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        self._watched = watched
        for job in jobs:
            if self._resources is None and (address := RunLocation.read(job.root)):
                self._resources, self._tracker = RunResources(job.root, address), JobTracker(address.site.autoscales)
            self._jobs[job.name] = job
            gone = JobStatus("ended", job.label, job_exit=JobExit(cause="unknown")) if _id(job) else self._unsubmitted()
            self._statuses[job.name] = JobStatus("queued", _id(job)) if self._resources else gone

    def poll(self) -> dict[str, JobStatus]:
        if self._resources and self._backoff.is_due():
            before = dict(self._statuses)
            self._submit_held(self._resources)
            try:
                self._query(self._resources)
            except ClusterError as error:  # which must never read as the end of a job
                for name in self._live():
                    self._statuses[name] = replace(self._statuses[name], detail=_clause(error), job_exit=None)
            self._backoff.asked(changed=self._statuses != before)
        return dict(self._statuses)

    def cancel(self, only: str | None = None) -> None:
        for name in [name for name in self._held if only in (None, name)]:
            self._statuses[name] = JobStatus("ended", job_exit=JobExit(cause="not_submitted"))
            self._held.remove(name)
        if self._resources is None or not (chosen := [name for name in self._live() if only in (None, name)]):
            return
        # Those that wait go first, or the end of the one before would let them start.
        labels = [self._jobs[name].label for name in reversed(chosen)]
        for label in labels:
            self._resources.delete(label)
        self._resources.await_no_pod(f"{gate.JOB} in ({','.join(labels)})")
        self._cancelled.update(chosen)
        self._query(self._resources)

    def close(self, run: RunFolder) -> None:
        if self._watched:
            return
        try:
            address = RunLocation.read(run.path)
            resources = self._resources or (address and RunResources(run.path, address))
            if resources and self._may_act(resources):
                unended = any(JobExit.read(job.folder) is None and _id(job) for job in job_files.stored(run))
                (resources.leave_for_now if unended or self._live() else resources.leave_for_good)()
        except UsageError as error:
            _log.warning(f"warning: the cluster could not be tidied; `cancel` on this run tries again. {error}")

    def _may_act(self, resources: RunResources) -> bool:
        return self._has_submitted or resources.address.is_trusted()

    def _live(self) -> list[str]:
        return [name for name, one in self._statuses.items() if one.state != "ended" and name not in self._held]

    def _unsubmitted(self) -> JobStatus:
        return JobStatus("held") if self._watched else JobStatus("ended", job_exit=JobExit(cause="not_submitted"))

    def _submit_held(self, resources: RunResources) -> None:
        for name in list(self._held):
            try:
                resources.submit(self._jobs[name])
                self._statuses[name] = JobStatus("queued", self._jobs[name].label)
            except KeyboardInterrupt:  # or the next look at the jobs would begin a long copy again
                self._statuses |= dict.fromkeys(self._held, self._unsubmitted())
                self._held.clear()
                raise
            except UsageError as error:
                if isinstance(error, UnavailableError) or (
                    isinstance(error, RefusedError) and preflight.is_full(error)
                ):
                    self._statuses[name] = JobStatus("held", detail=_clause(error))
                    return
                self._statuses[name] = JobStatus("ended", job_exit=JobExit(cause="impossible", detail=_clause(error)))
            self._held.remove(name)
            self._backoff.hurry()

    def _query(self, resources: RunResources) -> None:
        look = ClusterSnapshot(resources.api, *resources.look())
        if not self._watched and self._may_act(resources):
            if released := gate.releases(look.jobs, look.pods):
                for label, patch in released.items():
                    resources.api.patch("jobs", label, patch)
                look = ClusterSnapshot(resources.api, *resources.look())
            # Not at the poll that found it ended, so that its ending is on disk before the cluster forgets it.
            for name, job_status in self._statuses.items():
                if job_status.state == "ended" and look.of(self._jobs[name]):
                    resources.delete(self._jobs[name].label)
        seen = {name: self._tracker.live(self._jobs[name], look) for name in self._live()}
        for name, live in seen.items():
            self._statuses[name] = self._settled(self._jobs[name], live, look, resources)

    def _settled(self, job: Job, live: JobStatus | None, look: ClusterSnapshot, resources: RunResources) -> JobStatus:
        if not (look.of(job) or _id(job)):
            return self._unsubmitted()
        if self._watched:  # the files and the ending are the other command's to bring
            noted = JobExit.read(job.folder)
            return JobStatus("ended", job.label, job_exit=noted) if noted else live or JobStatus("running", job.label)
        if not self._may_act(resources):
            return replace(live, job_exit=None) if live else JobStatus("ended", job.label, _NOT_OURS)
        if live and live.state != "running":
            return live
        try:
            resources.fetch(job, ended=live is None)
        except UsageError as error:
            return live or JobStatus("running", job.label, f"it has ended, and its files wait. {error}".rstrip("."))
        job_exit = None if live else JobExit(cause="cancelled") if job.name in self._cancelled else None
        return live or JobStatus("ended", job.label, job_exit=job_exit or self._tracker.job_exit(job, look))


def _id(job: Job) -> str:
    return job.label if (job.folder / MANIFEST).exists() else ""


def _clause(error: Exception) -> str:
    return str(error).rstrip(".")
