"""Which suspended Jobs of a run may start. Kubernetes has neither dependencies nor gang scheduling. Pure."""

from __future__ import annotations

import json
from typing import Any

K8sObject = dict[str, Any]

RUN, ROLE, JOB = "qualify/run", "qualify/role", "qualify/job"  # labels
GATE = "qualify/gate"  # an annotation, there until the Job is let through: {"after": [JOB, ...], "queue": LABELS}


def selector(run: str) -> str:
    return f"{RUN}={run},{ROLE}=training"


def is_gated(job: K8sObject) -> bool:
    return GATE in job["metadata"].get("annotations", {})


def outcome(job: K8sObject) -> str | None:
    """The early conditions count too, since the final ones wait for pods on a lost node."""
    held = {one["type"] for one in job.get("status", {}).get("conditions", []) if one["status"] == "True"}
    return "failed" if held & {"Failed", "FailureTarget"} else "complete" if "Complete" in held else None


def pods_of(job: K8sObject, pods: list[K8sObject]) -> list[K8sObject]:
    return [pod for pod in pods if pod["metadata"]["labels"].get(JOB) == job["metadata"]["name"]]


def awaited(job: K8sObject, jobs: list[K8sObject]) -> list[str]:
    unended = {one["metadata"]["name"] for one in jobs if not outcome(one)}
    return [name for name in _gate(job)["after"] if name in unended]


def releases(jobs: list[K8sObject], pods: list[K8sObject]) -> dict[str, K8sObject]:
    """By name, the merge patch that lets each through.

    Without a queue, one gang is placed at a time: two that each held half of the nodes would wait for ever.
    """
    placing = any(_is_being_placed(job, pods) for job in jobs)
    patches: dict[str, K8sObject] = {}
    for job in sorted(filter(is_gated, jobs), key=lambda job: int(job["metadata"]["name"].rpartition("-")[2])):
        queue = _gate(job)["queue"]
        is_gang = job["spec"]["parallelism"] > 1 and not queue
        if awaited(job, jobs) or (is_gang and placing):
            continue
        placing |= is_gang
        patch: K8sObject = {"metadata": {"annotations": {GATE: None}, "labels": queue}}
        patches[job["metadata"]["name"]] = patch if queue else patch | {"spec": {"suspend": False}}
    return patches


def _gate(job: K8sObject) -> K8sObject:
    gate: K8sObject = json.loads(job["metadata"]["annotations"][GATE])
    return gate


def _is_being_placed(job: K8sObject, pods: list[K8sObject]) -> bool:
    placed = sum("nodeName" in pod["spec"] for pod in pods_of(job, pods))
    return not is_gated(job) and not outcome(job) and max(placed, 1) < job["spec"]["parallelism"]
