"""What a cluster offers, and whether a run's jobs could ever start on it."""

from __future__ import annotations

import os
from collections.abc import Collection

from runner.errors import UsageError
from runner.launch.jobs import Job
from runner.launch.k8s import api, manifests
from runner.launch.k8s.api import Api, NoClusterError, RefusedError
from runner.plan.k8s import Kubernetes
from runner.plan.site import Site
from runner.prose import count, listing

# k8s/rbac.yaml grants exactly these.
NEEDS = {
    "jobs": ("create", "get", "list", "patch", "delete"),
    "services": ("create", "get", "list", "delete"),
    "secrets": ("create",),
    "pods": ("list", "delete"),
    "pods/log": ("get",),
    "pods/exec": ("create", "get"),
    "events": ("list",),
    "persistentvolumeclaims": ("get",),
}


def gpus(site: Kubernetes) -> int:
    """0 where there is no cluster to ask, so that a plan can be made anywhere."""
    try:
        each = _gpus_of_each_node(api.of(site), site)
    except NoClusterError:
        return 0
    if each is None:  # which must not pass for a cluster without GPUs
        why = "come on demand" if site.autoscales else "may not be listed with your permissions"
        raise UsageError(f"The cluster's nodes {why}. Set device=cpu, or device=cuda with procs_per_node=.")
    return max(each, default=0)


def check(site: Site, jobs: Collection[Job]) -> None:
    if site.containers.mounts or site.containers.options:
        raise UsageError(
            "site.containers.mounts and .options mean nothing to a pod. Use site.k8s.pod_patch and .container_patch."
        )
    server = api.of(site.k8s)
    if denied := [f"{verb} {kind}" for kind, verbs in NEEDS.items() for verb in verbs if not server.allows(verb, kind)]:
        raise UsageError(
            f"Permission is denied to {listing(denied)} in the namespace {server.namespace}. Check site.k8s.namespace, "
            "or have k8s/rbac.yaml applied there."
        )
    each = _gpus_of_each_node(server, site.k8s)
    _check_claim(server, site.k8s, one_node=each is not None and len(each) == 1)
    for job in {(job.nodes, job.procs_per_node): job for job in jobs}.values():
        if each is not None:
            _check_shape(job, site.k8s, each)
        try:
            server.create("jobs", manifests.indexed_job(job, site.k8s, os.environ), trial=True)
        except RefusedError as error:
            if not is_full(error):
                raise UsageError(f"{error} Check site.k8s; `plan --scripts` shows what is asked for.") from None


def is_full(error: RefusedError) -> bool:
    """A quota on the count of objects, which waiting mends unless it is 0."""
    return "exceeded quota" in str(error) and not str(error).endswith("=0.")


def _gpus_of_each_node(server: Api, site: Kubernetes) -> list[int] | None:
    if site.autoscales:
        return None
    try:
        nodes = server.find("nodes", ",".join(f"{key}={value}" for key, value in site.node_selector.items()))
    except RefusedError as error:
        if error.status != 403:
            raise
        return None
    if not nodes:
        raise UsageError(
            f"No node has the labels {site.node_selector}. Check site.k8s.node_selector, or set "
            "site.k8s.autoscales=true if such nodes come on demand."
        )
    return [int(node["status"].get("capacity", {}).get(site.gpu_resource, 0)) for node in nodes]


def _check_claim(server: Api, site: Kubernetes, one_node: bool) -> None:
    claim = server.get("persistentvolumeclaims", site.claim)
    if claim is None:
        raise UsageError(
            f"The namespace {server.namespace} has no volume claim '{site.claim}'. Make one from k8s/volume.yaml, or "
            "name yours with site.k8s.claim."
        )
    if not {"ReadWriteMany", *["ReadWriteOnce"] * one_node} & set(claim["spec"]["accessModes"]):
        raise UsageError(
            f"The claim {site.claim} is {listing(claim['spec']['accessModes'])}, but pods on several nodes write to "
            "it. Use a ReadWriteMany claim, as in k8s/volume.yaml."
        )


def _check_shape(job: Job, site: Kubernetes, each: list[int]) -> None:
    needed = job.procs_per_node * (job.device == "cuda")
    cure = "site.k8s.node_selector, or set site.k8s.autoscales=true if such nodes come on demand"
    if needed > max(each):
        raise UsageError(
            f"A cell needs {count(needed, 'GPU')} ({site.gpu_resource}) on each node, and the cluster's nodes have at "
            f"most {max(each)}. Lower procs_per_node, check {cure}."
        )
    if job.nodes > (fitting := sum(has >= needed for has in each)):
        raise UsageError(
            f"A cell needs {job.nodes} nodes, and the cluster has {fitting} that fit. Lower matrix.nodes, check {cure}."
        )
