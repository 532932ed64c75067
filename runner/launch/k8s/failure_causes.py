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


def pod_disruption(pod: K8sObject) -> JobExit | None:
    """Say what killed a pod from outside, if anything did. A deleted pod is soon gone, so ask at every poll."""
    status = pod["status"]
    node = pod["spec"].get("nodeName", "no node")
    container_reasons = {termination.get("reason") for termination in _terminations(pod)}
    if "OOMKilled" in container_reasons:
        return JobExit(cause="out_of_memory", detail=f"on {node}. Raise site.k8s.memory_gb_per_proc")
    disruptions = [
        condition
        for condition in status.get("conditions", [])
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True"
    ]
    for source in (status, *disruptions):
        if reason := source.get("reason"):
            detail = f"on {node} ({source.get('message', reason).strip().rstrip('.')})"
            # A reason that is not listed comes from a kubelet that is shutting down or rejects the pod.
            return JobExit(cause=_REASONS.get(reason, "node_failure"), detail=detail)
    if {"Unknown", "ContainerStatusUnknown"} & container_reasons and "deletionTimestamp" not in pod["metadata"]:
        return JobExit(cause="node_failure", detail=f"{node} was restarted")
    return None


def exit_of_failed_job(job: Job, pods: list[K8sObject], events: list[K8sObject]) -> JobExit:
    """Say why a Job failed when no pod was seen to be disrupted. The job's files must have been fetched."""
    failures = []
    for pod in pods:
        if "deletionTimestamp" not in pod["metadata"]:
            failures += [termination for termination in _terminations(pod) if termination.get("exitCode")]
    if failures:
        from_files = exit_diagnosis.exit_of_finished_job(job)
        if from_files.cause == "no_worker":
            detail = from_files.detail or exit_diagnosis.last_lines(failures[0].get("message", ""))
            return JobExit(cause="no_worker", detail=detail)
    for event in events:
        if event["involvedObject"].get("name", "").startswith(f"{job.label}-") and event.get("reason") in _REASONS:
            return JobExit(cause=_REASONS[event["reason"]], detail=event.get("message", "").strip())
    if failures:
        return JobExit(cause="unknown", detail=f"a container exited with status {failures[0]['exitCode']}")
    return JobExit(cause="cancelled", detail="one of its pods was deleted or evicted")


def _terminations(pod: K8sObject) -> list[K8sObject]:
    return [container["state"].get("terminated", {}) for container in pending_reasons.container_statuses(pod)]
