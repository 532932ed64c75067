"""Decides which suspended Jobs of a run may start, since Kubernetes has neither dependencies nor gang scheduling.

A Job that has to wait is created suspended, with the GATE annotation. Releasing it removes the annotation.

A job of the run may be several Jobs, its parts. They have the same JOB label, and each waits for the one before.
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

# An annotation, there until the Job is released: {"after": [NAME, ...], "queue": LABELS}. A part that follows another
# also has "same_nodes", which is "required" or "preferred".
GATE = "qualify/gate"


def selector(run: str) -> str:
    """Build the label selector for a run's training Jobs and pods."""
    return f"{RUN}={run},{ROLE}=training"


def is_gated(job: K8sObject) -> bool:
    """Tell whether a Job still waits to be released."""
    return GATE in job["metadata"].get("annotations", {})


def has_a_queue(job: K8sObject) -> bool:
    """Tell whether a gated Job goes to a queue when it is released."""
    return bool(_gate(job)["queue"])


def outcome(job: K8sObject) -> str | None:
    """Return "failed" or "complete", or None if the Job has not ended."""
    conditions = job.get("status", {}).get("conditions", [])
    true_conditions = {condition["type"] for condition in conditions if condition["status"] == "True"}
    if true_conditions & {"Failed", "FailureTarget"}:  # Failed itself waits for pods on a lost node
        return "failed"
    return "complete" if "Complete" in true_conditions else None


def pods_of(job: K8sObject, pods: list[K8sObject]) -> list[K8sObject]:
    """Pick out a Job's pods."""
    return [pod for pod in pods if pod["metadata"]["labels"].get("job-name") == job["metadata"]["name"]]


def parts(label: str, jobs: list[K8sObject]) -> list[K8sObject]:
    """Pick out the Jobs that make up one job of the run, in the order in which they run."""
    own = [job for job in jobs if _label(job) == label]
    earlier = sorted((job for job in own if job["metadata"]["name"] != label), key=_part_number)
    return [*earlier, *(job for job in own if job["metadata"]["name"] == label)]


def waiting(jobs: list[K8sObject]) -> list[K8sObject]:
    """Pick out the Jobs that are still to be released."""
    return [job for job in _unended(jobs) if is_gated(job)]


def awaited(job: K8sObject, jobs: list[K8sObject]) -> list[str]:
    """Name the unended Jobs that a gated Job waits for."""
    unended = {other["metadata"]["name"] for other in _unended(jobs)}
    return [name for name in _gate(job)["after"] if name in unended]


def releases(jobs: list[K8sObject], pods: list[K8sObject]) -> dict[str, K8sObject]:
    """Choose the Jobs that may start now. Returns, by Job name, the merge patch that releases each.

    Without a queue, only one multi-node Job (a gang) is placed at a time: two that each held half of the nodes would
    wait for ever.
    """
    gang_being_placed = any(_is_being_placed(job, pods) for job in jobs)
    patches: dict[str, K8sObject] = {}
    for job in sorted(waiting(jobs), key=lambda job: int(_label(job).rpartition("-")[2])):
        queue = _gate(job)["queue"]
        is_gang = job["spec"]["parallelism"] > 1 and not queue
        if awaited(job, jobs) or (is_gang and gang_being_placed):
            continue
        gang_being_placed |= is_gang
        patch: K8sObject = {"metadata": {"annotations": {GATE: None}, "labels": queue}}
        if not queue:
            patch["spec"] = {"suspend": False}
        elif placement := _same_nodes(job, jobs, pods):
            patch["spec"] = {"template": {"spec": placement}}
        patches[job["metadata"]["name"]] = patch
    return patches


def _same_nodes(job: K8sObject, jobs: list[K8sObject], pods: list[K8sObject]) -> K8sObject | None:
    """Build the patch of a pod's spec that sends a part to the nodes on which the part before it ran."""
    gate = _gate(job)
    if "same_nodes" not in gate:
        return None
    previous = [other for other in jobs if other["metadata"]["name"] in gate["after"]]
    specs = [pod["spec"] for other in previous for pod in pods_of(other, pods) if pod["status"]["phase"] == "Succeeded"]
    if not specs:
        return None
    names = sorted({spec["nodeName"] for spec in specs})
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]} for name in names]
    if gate["same_nodes"] == "preferred":
        key = "preferredDuringSchedulingIgnoredDuringExecution"
        of_the_site = job["spec"]["template"]["spec"]["affinity"].get("nodeAffinity", {}).get(key, [])
        preferences = [*of_the_site, *({"weight": 100, "preference": term} for term in terms)]
        return {"affinity": {"nodeAffinity": {key: preferences}}}
    # Kueue added its flavor's labels to those pods' selector. They keep it from choosing a flavor with other nodes.
    common = set.intersection(*(set(spec.get("nodeSelector", {}).items()) for spec in specs))
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}, "nodeSelector": dict(common)}


def _unended(jobs: list[K8sObject]) -> list[K8sObject]:
    """The parts after one that failed never start, so they count as ended."""
    failed = {_label(job) for job in jobs if outcome(job) == "failed"}
    return [job for job in jobs if not outcome(job) and _label(job) not in failed]


def _label(job: K8sObject) -> str:
    return str(job["metadata"]["labels"][JOB])


def _part_number(job: K8sObject) -> int:
    return int(job["metadata"]["name"].rpartition("-part")[2])


def _gate(job: K8sObject) -> K8sObject:
    gate: K8sObject = json.loads(job["metadata"]["annotations"][GATE])
    return gate


def _is_being_placed(job: K8sObject, pods: list[K8sObject]) -> bool:
    placed = sum("nodeName" in pod["spec"] for pod in pods_of(job, pods))
    return not is_gated(job) and not outcome(job) and max(placed, 1) < job["spec"]["parallelism"]
