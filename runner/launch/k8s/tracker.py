"""Reads each job's standing from one look at the cluster, and remembers what a later look would no longer show."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass, field

from runner.launch import aftermath
from runner.launch.interface import Standing
from runner.launch.jobs import Job
from runner.launch.k8s import endings, obstacles
from runner.launch.k8s.api import Api
from runner.prose import listing
from runner.store.ending import Ending
from runner.worker.cluster import gate
from runner.worker.cluster.gate import Object


@dataclass
class Look:
    api: Api
    jobs: list[Object]
    pods: list[Object]

    def of(self, job: Job) -> Object | None:
        return next((one for one in self.jobs if one["metadata"]["name"] == job.label), None)

    @functools.cached_property
    def events(self) -> list[Object]:
        return self.api.find("events")

    @functools.cached_property
    def warnings(self) -> list[Object]:
        return self.api.find("events", fields="type=Warning")


@dataclass
class Tracker:
    autoscales: bool
    _suffered: dict[str, Ending] = field(default_factory=dict)
    _since: dict[str, tuple[str, float]] = field(default_factory=dict)  # by job: its obstacle, and when it began

    def live(self, job: Job, look: Look) -> Standing | None:
        """None once it is over."""
        if (found := look.of(job)) is None:
            return None
        pods = gate.pods_of(found, look.pods)
        if found["spec"].get("suspend") and not gate.outcome(found):
            self._suffered.pop(job.name, None)  # a queue that takes its pods away will make new ones
            return Standing("queued", job.label, _why_suspended(found, look))
        if suffered := next(filter(None, map(endings.of_a_pod, pods)), None):
            self._suffered.setdefault(job.name, suffered)
        # The kubelet starts no further container after one in which a process was killed for memory.
        if gate.outcome(found) or (suffered and suffered.cause == "out_of_memory"):
            return None
        running = len(pods) == job.nodes and all(map(obstacles.has_begun, pods))
        obstacle = obstacles.find(found, pods, [] if running else look.warnings, self.autoscales)
        if obstacle is None:
            self._since.pop(job.name, None)
            nodes = listing(sorted(pod["spec"].get("nodeName", "") for pod in pods))
            return Standing("running", job.label, f"on {nodes}") if running else Standing("queued", job.label)
        if self._since.get(job.name, ("", 0))[0] != obstacle.kind:
            self._since[job.name] = obstacle.kind, time.monotonic()
        hopeless = time.monotonic() - self._since[job.name][1] >= obstacle.patience_s
        ending = Ending(cause="impossible", detail=obstacle.detail) if hopeless else None
        return Standing("running" if running else "queued", job.label, obstacle.detail, ending)

    def ending(self, job: Job, look: Look) -> Ending:
        """The job's files must have been fetched."""
        found = look.of(job)
        if job.name in self._suffered:
            return self._suffered[job.name]
        if found is None:
            return Ending(cause="cancelled", detail="its Job was deleted")
        if gate.outcome(found) == "complete":
            return aftermath.of_a_job_that_ran(job)
        return endings.of_a_failed_job(job, gate.pods_of(found, look.pods), look.events)


def _why_suspended(job: Object, look: Look) -> str:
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
