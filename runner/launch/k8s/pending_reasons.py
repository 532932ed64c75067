"""Works out why a Job's pods are not running yet, and whether waiting can help."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from runner.launch.k8s.in_pod.gate import K8sObject

_PULLING = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_NO_SUCH_IMAGE = re.compile(r"not found|denied|unauthorized|forbidden|no match for platform|manifest unknown", re.I)
_NOT_ALLOWED = re.compile(r"is forbidden|is invalid|denied the request")
_GLITCH_S = 15.0  # a Secret or an account that was made a moment ago, or a node that is just starting
_OUTAGE_S = 40.0  # in which the kubelet has tried a pull three times


@dataclass(frozen=True)
class PendingReason:
    """Why a pod is pending. `detail` is for the user, and `kind` tells whether a later reason is the same one."""

    kind: str
    detail: str
    patience_s: float = math.inf  # once it has lasted this long, the job can never start


def find(job: K8sObject, pods: list[K8sObject], warnings: list[K8sObject], autoscales: bool) -> PendingReason | None:
    """Find why a Job's pods are pending, if they are. Of several reasons, the one with the least patience wins."""
    reasons = [reason for pod in pods for reason in _pod_reasons(pod, warnings, autoscales)]
    wanted = job["spec"]["parallelism"]
    if len(pods) < wanted and (refusal := _latest_warning(warnings, job)):
        reasons.append(_creation_reason(refusal, wanted))
    return min(reasons, key=lambda reason: reason.patience_s, default=None)


def container_statuses(pod: K8sObject) -> list[K8sObject]:
    """List the statuses of a pod's init containers and containers."""
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def has_begun(pod: K8sObject) -> bool:
    """Tell whether any container of a pod has started."""
    return any("waiting" not in container["state"] for container in container_statuses(pod))


def _pod_reasons(pod: K8sObject, warnings: list[K8sObject], autoscales: bool) -> Iterator[PendingReason]:
    for condition in pod["status"].get("conditions", []):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield _scheduling_reason(condition.get("message", ""), autoscales)
    for container in container_statuses(pod):
        reason, message = (container["state"].get("waiting", {}).get(key, "") for key in ("reason", "message"))
        if reason in _PULLING:
            is_permanent = reason in ("InvalidImageName", "ErrImageNeverPull") or _NO_SUCH_IMAGE.search(message)
            cause = message.rpartition('": ')[2].replace(container["image"], "it") or reason
            detail = (
                f"the image {container['image']} cannot be pulled ({cause}). Check its name and site.k8s.pull_secrets"
            )
            yield PendingReason("image", detail, 0 if is_permanent else _OUTAGE_S)
        elif reason in ("CreateContainerConfigError", "CreateContainerError"):
            yield PendingReason("container", f"its container cannot be made ({message}). Check site.k8s", _GLITCH_S)
    if "nodeName" in pod["spec"] and not has_begun(pod) and (warning := _latest_warning(warnings, pod)):
        yield PendingReason("node", f"its pod does not start on {pod['spec']['nodeName']} ({warning})")


def _scheduling_reason(message: str, autoscales: bool) -> PendingReason:
    """The scheduler says on how many nodes ending other pods would not help. A node that is down may come back."""
    summary = re.split(r"\.? ?(?:no new claims to deallocate, )?preemption:", message)[0].rstrip(".")
    preemption_cannot_help = re.search(
        r"preemption: 0/(\d+) nodes are available: \1 Preemption is not helpful", message
    )
    temporary = re.search(r"node\.kubernetes\.io/|were unschedulable|untolerated taint\(s\)|unbound immediate", message)
    if preemption_cannot_help and not temporary and not autoscales:
        advice = "Check procs_per_node and site.k8s, or set site.k8s.autoscales=true if such nodes come on demand"
        return PendingReason("nodes", f"no node can ever take its pod ({summary}). {advice}", _GLITCH_S)
    return PendingReason("busy", f"its pod cannot be scheduled yet ({summary})")


def _creation_reason(message: str, pod_count: int) -> PendingReason:
    from kubernetes.utils import parse_quantity

    summary = message.removeprefix("Error creating: ")
    summary = re.sub(r'^pods "[^"]*" is forbidden: ', "", summary)
    if quota := re.search(r"exceeded quota: \S+ requested: (\S+), used: \S+ limited: (\S+)", summary):
        requested, limited = (dict(pair.split("=") for pair in listed.split(",")) for listed in quota.groups())
        if any(pod_count * parse_quantity(requested[name]) > parse_quantity(limited[name]) for name in limited):
            return PendingReason(
                "quota", f"it is larger than the namespace's quota ({summary}). Lower it, or ask for more", 0
            )
        return PendingReason("busy", f"the namespace's quota is in use ({summary})")
    if _NOT_ALLOWED.search(message):
        return PendingReason(
            "refused", f"its pods are refused ({summary}). Check site.k8s against the namespace", _GLITCH_S
        )
    return PendingReason("busy", f"its pods cannot be made yet ({summary})")


def _latest_warning(warnings: list[K8sObject], about: K8sObject) -> str:
    relevant = [
        event
        for event in warnings
        if event["involvedObject"].get("uid") == about["metadata"]["uid"] and event.get("reason") != "FailedScheduling"
    ]
    return (
        max(relevant, key=lambda event: event.get("lastTimestamp") or "", default={"message": ""}).get("message", "")
        or ""
    )
