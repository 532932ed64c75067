"""Reads each job's standing from one look at the cluster, and remembers what a later look would no longer show."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass, field

from runner.formatting import listing
from runner.launch import exit_diagnosis
from runner.launch.interface import JobStatus
from runner.launch.jobs import Job
from runner.launch.k8s import failure_causes, pending_reasons
from runner.launch.k8s.api import Api
from runner.launch.k8s.in_pod import gate
from runner.launch.k8s.in_pod.gate import K8sObject
from runner.store.job_exit import JobExit


@dataclass
class ClusterSnapshot:
    api: Api
    jobs: list[K8sObject]
    pods: list[K8sObject]

    def of(self, job: Job) -> K8sObject | None:
        return next((one for one in self.jobs if one["metadata"]["name"] == job.label), None)

    @functools.cached_property
    def events(self) -> list[K8sObject]:
        return self.api.find("events")

    @functools.cached_property
    def warnings(self) -> list[K8sObject]:
        return self.api.find("events", fields="type=Warning")


@dataclass
class JobTracker:
    autoscales: bool
    _suffered: dict[str, JobExit] = field(default_factory=dict)
    _since: dict[str, tuple[str, float]] = field(default_factory=dict)  # by job: its obstacle, and when it began

    def live(self, job: Job, look: ClusterSnapshot) -> JobStatus | None:
        """None once it is over."""
        if (found := look.of(job)) is None:
            return None
        pods = gate.pods_of(found, look.pods)
        if found["spec"].get("suspend") and not gate.outcome(found):
            self._suffered.pop(job.name, None)  # a queue that takes its pods away will make new ones
            return JobStatus("queued", job.label, _why_suspended(found, look))
        if suffered := next(filter(None, map(failure_causes.of_a_pod, pods)), None):
            self._suffered.setdefault(job.name, suffered)
        # The kubelet starts no further container after one in which a process was killed for memory.
        if gate.outcome(found) or (suffered and suffered.cause == "out_of_memory"):
            return None
        running = len(pods) == job.nodes and all(map(pending_reasons.has_begun, pods))
        pending_reason = pending_reasons.find(found, pods, [] if running else look.warnings, self.autoscales)
        if pending_reason is None:
            self._since.pop(job.name, None)
            nodes = listing(sorted(pod["spec"].get("nodeName", "") for pod in pods))
            return JobStatus("running", job.label, f"on {nodes}") if running else JobStatus("queued", job.label)
        if self._since.get(job.name, ("", 0))[0] != pending_reason.kind:
            self._since[job.name] = pending_reason.kind, time.monotonic()
        hopeless = time.monotonic() - self._since[job.name][1] >= pending_reason.patience_s
        job_exit = JobExit(cause="impossible", detail=pending_reason.detail) if hopeless else None
        return JobStatus("running" if running else "queued", job.label, pending_reason.detail, job_exit)

    def job_exit(self, job: Job, look: ClusterSnapshot) -> JobExit:
        """The job's files must have been fetched."""
        found = look.of(job)
        if job.name in self._suffered:
            return self._suffered[job.name]
        if found is None:
            return JobExit(cause="cancelled", detail="its Job was deleted")
        if gate.outcome(found) == "complete":
            return exit_diagnosis.exit_of_finished_job(job)
        return failure_causes.of_a_failed_job(job, gate.pods_of(found, look.pods), look.events)


def _why_suspended(job: K8sObject, look: ClusterSnapshot) -> str:
    if not gate.is_gated(job):
        # Kueue says why in the events of a Workload that is named for the Job.
        own = [
            one
            for one in look.warnings
            if one["involvedObject"].get("name", "").startswith(f"job-{job['metadata']['name']}-")
        ]
        why = "".join(f" ({one.get('message', '')})" for one in own[-1:])
        return f"it is suspended until its queue admits it{why}"
    if awaited := [name.rpartition("-")[2] for name in gate.awaited(job, look.jobs)]:
        return f"it waits for job {listing(awaited)}"
    return "the run's multi-node jobs are placed one at a time"
