"""Decides which suspended Jobs of a run may start, since Kubernetes has neither dependencies nor gang scheduling.

A Job that has to wait is created suspended, with the GATE annotation. Releasing it removes the annotation.
"""

from __future__ import annotations

import json
from typing import Any

K8sObject = dict[str, Any]

# Label keys.
RUN = "qualify/run"
ROLE = "qualify/role"
JOB = "qualify/job"

# The helper Jobs' values of ROLE.
TRANSFER_ROLE = "courier"
RELEASER_ROLE = "steward"

GATE = "qualify/gate"  # an annotation, there until the Job is released: {"after": [JOB, ...], "queue": LABELS}


def selector(run: str) -> str:
    """Build the label selector for a run's training Jobs and pods."""
    return f"{RUN}={run},{ROLE}=training"


def is_gated(job: K8sObject) -> bool:
    """Tell whether a Job still waits to be released."""
    return GATE in job["metadata"].get("annotations", {})


def outcome(job: K8sObject) -> str | None:
    """Return "failed" or "complete", or None if the Job has not ended."""
    conditions = job.get("status", {}).get("conditions", [])
    true_conditions = {condition["type"] for condition in conditions if condition["status"] == "True"}
    if true_conditions & {"Failed", "FailureTarget"}:  # Failed itself waits for pods on a lost node
        return "failed"
    return "complete" if "Complete" in true_conditions else None


def pods_of(job: K8sObject, pods: list[K8sObject]) -> list[K8sObject]:
    """Pick out a Job's pods."""
    return [pod for pod in pods if pod["metadata"]["labels"].get(JOB) == job["metadata"]["name"]]


def awaited(job: K8sObject, jobs: list[K8sObject]) -> list[str]:
    """Name the unended Jobs that a gated Job waits for."""
    unended = {other["metadata"]["name"] for other in jobs if not outcome(other)}
    return [name for name in _gate(job)["after"] if name in unended]


def releases(jobs: list[K8sObject], pods: list[K8sObject]) -> dict[str, K8sObject]:
    """Choose the Jobs that may start now. Returns, by Job name, the merge patch that releases each.

    Without a queue, only one multi-node Job (a gang) is placed at a time: two that each held half of the nodes would
    wait for ever.
    """
    gang_being_placed = any(_is_being_placed(job, pods) for job in jobs)
    patches: dict[str, K8sObject] = {}
    for job in sorted(filter(is_gated, jobs), key=lambda job: int(job["metadata"]["name"].rpartition("-")[2])):
        queue = _gate(job)["queue"]
        is_gang = job["spec"]["parallelism"] > 1 and not queue
        if awaited(job, jobs) or (is_gang and gang_being_placed):
            continue
        gang_being_placed |= is_gang
        patch: K8sObject = {"metadata": {"annotations": {GATE: None}, "labels": queue}}
        patches[job["metadata"]["name"]] = patch if queue else patch | {"spec": {"suspend": False}}
    return patches


def _gate(job: K8sObject) -> K8sObject:
    gate: K8sObject = json.loads(job["metadata"]["annotations"][GATE])
    return gate


def _is_being_placed(job: K8sObject, pods: list[K8sObject]) -> bool:
    placed = sum("nodeName" in pod["spec"] for pod in pods_of(job, pods))
    return not is_gated(job) and not outcome(job) and max(placed, 1) < job["spec"]["parallelism"]
