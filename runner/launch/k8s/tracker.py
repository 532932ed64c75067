"""Derives job statuses from snapshots of the cluster."""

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
    """A run's Jobs and pods at one moment. Events are fetched only if they are needed."""

    api: Api
    jobs: list[K8sObject]
    pods: list[K8sObject]

    def find_job(self, job: Job) -> K8sObject | None:
        """Find the Kubernetes Job that a job has got to: its first part that is not complete, or else its last.

        None if the last, which is created last, does not exist.
        """
        parts = gate.parts(job.label, self.jobs)
        if not parts or parts[-1]["metadata"]["name"] != job.label:
            return None
        return next((part for part in parts if gate.outcome(part) != "complete"), parts[-1])

    @functools.cached_property
    def events(self) -> list[K8sObject]:
        """The namespace's events."""
        return self.api.find("events")

    @functools.cached_property
    def warnings(self) -> list[K8sObject]:
        """The namespace's warning events."""
        return self.api.find("events", fields="type=Warning")


@dataclass
class JobTracker:
    """Follows jobs from snapshot to snapshot, and remembers disruptions that a later one would no longer show."""

    autoscales: bool
    _disruptions: dict[str, JobExit] = field(default_factory=dict)
    _pending_since: dict[str, tuple[str, float]] = field(default_factory=dict)  # by job: kind of reason, and time

    def live_status(self, job: Job, snapshot: ClusterSnapshot) -> JobStatus | None:
        """Return the status of a queued or running job, or None once it is over."""
        k8s_job = snapshot.find_job(job)
        if k8s_job is None:
            return None
        pods = gate.pods_of(k8s_job, snapshot.pods)
        if k8s_job["spec"].get("suspend") and not gate.outcome(k8s_job):
            self._disruptions.pop(job.name, None)  # a queue that takes its pods away will make new ones
            return JobStatus("queued", job.label, _why_suspended(k8s_job, snapshot))
        disruption = next(filter(None, map(failure_causes.pod_disruption, pods)), None)
        if disruption:
            self._disruptions.setdefault(job.name, disruption)
        # The kubelet starts no further container after one in which a process was killed for memory.
        if gate.outcome(k8s_job) or (disruption and disruption.cause == "out_of_memory"):
            return None

        running = len(pods) == job.nodes and all(pending_reasons.has_begun(pod) for pod in pods)
        reason = pending_reasons.find(k8s_job, pods, [] if running else snapshot.warnings, self.autoscales)
        if reason is None:
            self._pending_since.pop(job.name, None)
            nodes = listing(sorted(pod["spec"].get("nodeName", "") for pod in pods))
            return JobStatus("running", job.label, f"on {nodes}") if running else JobStatus("queued", job.label)
        can_never_start = self._seconds_pending(job, reason.kind) >= reason.patience_s
        job_exit = JobExit(cause="impossible", detail=reason.detail) if can_never_start else None
        return JobStatus("running" if running else "queued", job.label, reason.detail, job_exit)

    def _seconds_pending(self, job: Job, kind: str) -> float:
        previous_kind, since = self._pending_since.get(job.name, ("", 0.0))
        if kind != previous_kind:
            since = time.monotonic()
            self._pending_since[job.name] = (kind, since)
        return time.monotonic() - since

    def job_exit(self, job: Job, snapshot: ClusterSnapshot) -> JobExit:
        """Say why a job ended. Its files must have been fetched."""
        k8s_job = snapshot.find_job(job)
        if job.name in self._disruptions:
            return self._disruptions[job.name]
        if k8s_job is None:
            return JobExit(cause="cancelled", detail="its Job was deleted")
        if gate.outcome(k8s_job) == "complete":
            return exit_diagnosis.exit_of_finished_job(job)
        return failure_causes.exit_of_failed_job(job, gate.pods_of(k8s_job, snapshot.pods), snapshot.events)


def _why_suspended(job: K8sObject, snapshot: ClusterSnapshot) -> str:
    if not gate.is_gated(job):
        # Kueue says why in the events of a Workload that is named for the Job.
        events = [
            event
            for event in snapshot.warnings
            if event["involvedObject"].get("name", "").startswith(f"job-{job['metadata']['name']}-")
        ]
        why = "".join(f" ({event.get('message', '')})" for event in events[-1:])
        return f"it is suspended until its queue admits it{why}"
    if awaited := [name.rpartition("-")[2] for name in gate.awaited(job, snapshot.jobs)]:
        return f"it waits for job {listing(awaited)}"
    if gate.has_a_queue(job):
        return "it has yet to be handed to its queue"
    return "the run's multi-node jobs are placed one at a time"
