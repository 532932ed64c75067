"""Why a Job's pods are not running yet, and whether waiting can mend it. Pure."""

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
    kind: str
    detail: str
    patience_s: float = math.inf  # after which it is taken to be for ever


def find(job: K8sObject, pods: list[K8sObject], warnings: list[K8sObject], autoscales: bool) -> PendingReason | None:
    """The most hopeless, if any."""
    found = [one for pod in pods for one in _of_a_pod(pod, warnings, autoscales)]
    wanted = job["spec"]["parallelism"]
    if len(pods) < wanted and (refusal := _latest(warnings, job)):
        found.append(_of_a_refusal(refusal, wanted))
    return min(found, key=lambda one: one.patience_s, default=None)


def containers(pod: K8sObject) -> list[K8sObject]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def has_begun(pod: K8sObject) -> bool:
    return any("waiting" not in one["state"] for one in containers(pod))


def _of_a_pod(pod: K8sObject, warnings: list[K8sObject], autoscales: bool) -> Iterator[PendingReason]:
    for condition in pod["status"].get("conditions", []):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield _of_the_scheduler(condition.get("message", ""), autoscales)
    for one in containers(pod):
        reason, message = (one["state"].get("waiting", {}).get(key, "") for key in ("reason", "message"))
        if reason in _PULLING:
            sure = reason not in _PULLING[:2] or _NO_SUCH_IMAGE.search(message)
            cause = message.rpartition('": ')[2].replace(one["image"], "it") or reason
            detail = f"the image {one['image']} cannot be pulled ({cause}). Check its name and site.k8s.pull_secrets"
            yield PendingReason("image", detail, 0 if sure else _OUTAGE_S)
        elif reason in ("CreateContainerConfigError", "CreateContainerError"):
            yield PendingReason("container", f"its container cannot be made ({message}). Check site.k8s", _GLITCH_S)
    if "nodeName" in pod["spec"] and not has_begun(pod) and (warning := _latest(warnings, pod)):
        yield PendingReason("node", f"its pod does not start on {pod['spec']['nodeName']} ({warning})")


def _of_the_scheduler(message: str, autoscales: bool) -> PendingReason:
    """The scheduler says on how many nodes ending other pods would not help. A node that is down may come back."""
    said = re.split(r"\.? ?(?:no new claims to deallocate, )?preemption:", message)[0].rstrip(".")
    nowhere = re.search(r"preemption: 0/(\d+) nodes are available: \1 Preemption is not helpful", message)
    passing = re.search(r"node\.kubernetes\.io/|were unschedulable|untolerated taint\(s\)|unbound immediate", message)
    if nowhere and not passing and not autoscales:
        cure = "Check procs_per_node and site.k8s, or set site.k8s.autoscales=true if such nodes come on demand"
        return PendingReason("nodes", f"no node can ever take its pod ({said}). {cure}", _GLITCH_S)
    return PendingReason("busy", f"its pod cannot be scheduled yet ({said})")


def _of_a_refusal(message: str, pods: int) -> PendingReason:
    from kubernetes.utils import parse_quantity

    said = message.removeprefix("Error creating: ")
    said = re.sub(r'^pods "[^"]*" is forbidden: ', "", said)
    if quota := re.search(r"exceeded quota: \S+ requested: (\S+), used: \S+ limited: (\S+)", said):
        asked, limited = (dict(pair.split("=") for pair in listed.split(",")) for listed in quota.groups())
        if any(pods * parse_quantity(asked[name]) > parse_quantity(limited[name]) for name in limited):
            return PendingReason(
                "quota", f"it is larger than the namespace's quota ({said}). Lower it, or ask for more", 0
            )
        return PendingReason("busy", f"the namespace's quota is in use ({said})")
    if _NOT_ALLOWED.search(message):
        return PendingReason(
            "refused", f"its pods are refused ({said}). Check site.k8s against the namespace", _GLITCH_S
        )
    return PendingReason("busy", f"its pods cannot be made yet ({said})")


def _latest(warnings: list[K8sObject], about: K8sObject) -> str:
    own = [
        one
        for one in warnings
        if one["involvedObject"].get("uid") == about["metadata"]["uid"] and one.get("reason") != "FailedScheduling"
    ]
    return max(own, key=lambda one: one.get("lastTimestamp") or "", default={"message": ""}).get("message", "") or ""
