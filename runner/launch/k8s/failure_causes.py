"""Why a Job failed, from its pods and events."""

from __future__ import annotations

from runner.launch import exit_diagnosis
from runner.launch.jobs import Job
from runner.launch.k8s import pending_reasons
from runner.launch.k8s.in_pod.gate import K8sObject
from runner.store.job_exit import Cause, JobExit

# The reasons of a pod's status, of its DisruptionTarget condition, and of its events.
_REASONS: dict[str, Cause] = {
    "DeadlineExceeded": "time_limit",
    "PreemptionByScheduler": "preempted",
    "Preempted": "preempted",
    "Preempting": "preempted",
    "Evicted": "evicted",
    "EvictionByEvictionAPI": "evicted",
    "TerminationByKubelet": "evicted",
    "DeletionByTaintManager": "node_failure",
    "DeletionByPodGC": "node_failure",
    "NodeNotReady": "node_failure",
}


def of_a_pod(pod: K8sObject) -> JobExit | None:
    """What befell it from outside. A deleted pod is soon gone, so ask at every poll."""
    status, node = pod["status"], pod["spec"].get("nodeName", "no node")
    reasons = [one["state"].get("terminated", {}).get("reason") for one in pending_reasons.containers(pod)]
    if "OOMKilled" in reasons:
        return JobExit(cause="out_of_memory", detail=f"on {node}. Raise site.k8s.memory_gb_per_proc")
    disruptions = [
        one for one in status.get("conditions", []) if (one["type"], one["status"]) == ("DisruptionTarget", "True")
    ]
    for told in (status, *disruptions):
        if reason := told.get("reason"):  # any other is a kubelet that shuts down, or turns the pod away
            detail = f"on {node} ({told.get('message', reason).strip().rstrip('.')})"
            return JobExit(cause=_REASONS.get(reason, "node_failure"), detail=detail)
    if {"Unknown", "ContainerStatusUnknown"} & set(reasons) and "deletionTimestamp" not in pod["metadata"]:
        return JobExit(cause="node_failure", detail=f"{node} was restarted")
    return None


def of_a_failed_job(job: Job, pods: list[K8sObject], events: list[K8sObject]) -> JobExit:
    """Where no pod has been seen to suffer. The job's files must have been fetched."""
    exits = [
        ended
        for pod in pods
        if "deletionTimestamp" not in pod["metadata"]
        for one in pending_reasons.containers(pod)
        if (ended := one["state"].get("terminated", {})).get("exitCode")
    ]
    if exits and (own := exit_diagnosis.exit_of_finished_job(job)).cause == "no_worker":
        return JobExit(cause="no_worker", detail=own.detail or exit_diagnosis.last_lines(exits[0].get("message", "")))
    for event in events:
        if event["involvedObject"].get("name", "").startswith(f"{job.label}-") and event.get("reason") in _REASONS:
            return JobExit(cause=_REASONS[event["reason"]], detail=event.get("message", "").strip())
    if exits:
        return JobExit(cause="unknown", detail=f"a container exited with status {exits[0]['exitCode']}")
    return JobExit(cause="cancelled", detail="one of its pods was deleted or evicted")
