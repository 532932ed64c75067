"""The nodes that a site's pods may use, and whether a job fits them when they are empty."""

from __future__ import annotations

import re
from collections.abc import Mapping

from runner.config.k8s_site import GPU_RESOURCES, Kubernetes
from runner.errors import UsageError
from runner.launch.jobs import Job
from runner.launch.k8s.api import Api
from runner.launch.k8s.errors import RefusedError
from runner.launch.k8s.in_pod.gate import K8sObject

Resources = Mapping[str, str]
_ADVICE = "site.k8s.node_selector and .tolerations, or set site.k8s.autoscales=true if such nodes come on demand"
# What the device plugins of Intel's GPUs, Gaudi, TPU, Neuron and Ascend list, and shares of NVIDIA's and AMD's GPUs.
_OTHER_ACCELERATOR = re.compile(
    r"gpu\.intel\.com/|intel\.com/(gpu|gaudi)|habana\.ai/|google\.com/tpu|aws\.amazon\.com/neuron|huawei\.com/(Ascend|npu)"
    r"|nvidia\.com/(mig-|gpu\.)|amd\.com/[scdqt]px"
)


def usable(server: Api, site: Kubernetes) -> list[Resources] | None:
    """List the allocatable resources of each node that the site's pods may use. None if that cannot be known."""
    if site.autoscales:
        return None
    try:
        nodes = _selected(server, site)
    except RefusedError as error:
        if error.status != 403:
            raise
        return None
    if not nodes:
        raise UsageError(f"No node has the labels {site.node_selector}. Check {_ADVICE}.")
    # The cluster adds a toleration for each extended resource that a pod asks for, where it is set up to.
    gpu_resources = [site.gpu_resource] if site.gpu_resource else GPU_RESOURCES
    implied = [{"key": name, "operator": "Exists"} for name in (*gpu_resources, *site.resources)]
    tolerations = [*site.tolerations, *site.pod_patch.get("spec", {}).get("tolerations", []), *implied]
    return [node["status"].get("allocatable", {}) for node in nodes if admits(node, tolerations)]


def gpu_resource(site: Kubernetes, nodes: list[Resources]) -> str:
    """Name the resource that stands for a GPU: the site's, or else the first usual one that the nodes have."""
    present = [name for name in GPU_RESOURCES if any(node.get(name, "0") != "0" for node in nodes)]
    return site.gpu_resource or (present or GPU_RESOURCES)[0]


def accelerators(server: Api, site: Kubernetes) -> list[str]:
    """Name the resources of the site's nodes that are accelerators of any make.

    Tainted nodes count too, since a pool of accelerators usually has a taint.
    """
    listed = [pair for node in _selected(server, site) for pair in node["status"].get("allocatable", {}).items()]
    present = {name for name, amount in listed if amount != "0"}
    return sorted(name for name in present if name in GPU_RESOURCES or _OTHER_ACCELERATOR.match(name))


def admits(node: K8sObject, tolerations: list[K8sObject]) -> bool:
    """Tell whether a pod with these tolerations could run on a node. One that is down or cordoned may come back."""
    return all(
        taint["effect"] == "PreferNoSchedule"
        or taint["key"].startswith("node.kubernetes.io/")
        or any(_tolerates(toleration, taint) for toleration in tolerations)
        for taint in node["spec"].get("taints", [])
    )


def check_fit(job: Job, requests: Resources, nodes: list[Resources]) -> None:
    """Raise UsageError if too few nodes, even when empty, could give a job's pods what they request."""
    from kubernetes.utils import parse_quantity

    def amount(resources: Resources, name: str) -> float:
        try:
            return float(parse_quantity(resources.get(name, "0")))
        except ValueError:
            raise UsageError(f"{name}: {resources[name]} is no quantity. Write one such as 1, 500m or 2Gi.") from None

    for name, requested in requests.items():
        largest = max(nodes, key=lambda node: amount(node, name), default={})
        if nodes and amount(requests, name) > amount(largest, name):
            raise UsageError(
                f"A cell needs {requested} {name} on each node, and the cluster's nodes have at most "
                f"{largest.get(name, 0)}. Lower procs_per_node or what each rank asks for, check {_ADVICE}."
            )
    fitting = sum(all(amount(requests, name) <= amount(node, name) for name in requests) for node in nodes)
    if job.nodes > fitting:
        raise UsageError(
            f"A cell needs {job.nodes} nodes, and the cluster has {fitting} that fit. Lower matrix.nodes, "
            f"check {_ADVICE}."
        )


def _selected(server: Api, site: Kubernetes) -> list[K8sObject]:
    return server.find("nodes", ",".join(f"{key}={value}" for key, value in site.node_selector.items()))


def _tolerates(toleration: K8sObject, taint: K8sObject) -> bool:
    same = all(toleration.get(key) in (None, "", taint[key]) for key in ("key", "effect"))
    return same and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
