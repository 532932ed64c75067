"""What a cluster offers, and whether a run's jobs could ever start on it."""

from __future__ import annotations

import os
from collections.abc import Collection

from runner.config.k8s_site import GPU_RESOURCES, Kubernetes
from runner.config.site import Site
from runner.errors import UsageError
from runner.formatting import listing
from runner.launch.jobs import Job
from runner.launch.k8s import api, manifests, nodes
from runner.launch.k8s.api import Api
from runner.launch.k8s.errors import NoClusterError, RefusedError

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
    """Count the GPUs of the largest usable node. 0 if there is no cluster, so that a plan can be made anywhere.

    Raises UsageError if the nodes have only accelerators that cannot be used, so that no run lands on CPUs unasked.
    """
    try:
        server = api.for_site(site)
        usable = nodes.usable(server, site)
    except NoClusterError:
        return 0
    if usable is None:  # which must not pass for a cluster without GPUs
        why = "come on demand" if site.autoscales else "may not be listed with your permissions"
        raise UsageError(f"The cluster's nodes {why}. Set device=cpu, or device=cuda with procs_per_node=.")
    resource = nodes.gpu_resource(site, usable)
    count = max((int(node.get(resource, 0)) for node in usable), default=0)
    if not count:
        _refuse_unused_accelerators(nodes.accelerators(server, site), resource)
    return count


def _refuse_unused_accelerators(accelerators: list[str], gpu_resource: str) -> None:
    if gpus_out_of_reach := [name for name in accelerators if name in GPU_RESOURCES]:
        raise UsageError(
            f"The cluster has {listing(gpus_out_of_reach)}, but no node that the pods may use has {gpu_resource}. "
            "Check site.k8s.tolerations and site.k8s.gpu_resource, or set device=cpu to train on CPUs."
        )
    if accelerators:
        raise UsageError(
            f"The cluster's nodes have {listing(accelerators)}, and only NVIDIA and AMD GPUs can be used. Set "
            "device=cpu to train on their CPUs, or site.k8s.gpu_resource if that is a share of such a GPU."
        )


def with_gpu_resource(site: Kubernetes) -> Kubernetes:
    """Return the site with `gpu_resource` filled in from what the nodes have."""
    if site.gpu_resource:
        return site
    usable = nodes.usable(api.for_site(site), site)
    return site.model_copy(update={"gpu_resource": nodes.gpu_resource(site, usable or [])})


def check(site: Site, jobs: Collection[Job]) -> None:
    """Raise UsageError unless the permissions, the volume claim and the nodes are enough for the jobs."""
    if site.containers.mounts or site.containers.options:
        raise UsageError(
            "site.containers.mounts and .options mean nothing to a pod. Use site.k8s.pod_patch and .container_patch."
        )
    server = api.for_site(site.k8s)
    denied = []
    for kind, verbs in NEEDS.items():
        denied += [f"{verb} {kind}" for verb in verbs if not server.allows(verb, kind)]
    if denied:
        raise UsageError(
            f"Permission is denied to {listing(denied)} in the namespace {server.namespace}. Check site.k8s.namespace, "
            "or have k8s/rbac.yaml applied there."
        )
    k8s = with_gpu_resource(site.k8s)
    usable = nodes.usable(server, k8s)
    _check_claim(server, k8s, one_node=usable is not None and len(usable) == 1)
    job_by_shape = {(job.nodes, job.procs_per_node): job for job in jobs}
    for job in job_by_shape.values():
        manifest = manifests.indexed_jobs(job, k8s, os.environ)[0]
        if usable is not None:
            nodes.check_fit(job, manifest["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"], usable)
        try:
            accepted = server.create("jobs", manifest, dry_run=True) or manifest
        except RefusedError as error:
            if is_quota_full(error):
                continue
            raise UsageError(f"{error} Check site.k8s; `plan --scripts` shows what is asked for.") from None
        if manifests.QUEUE in accepted["metadata"]["labels"].keys() - manifest["metadata"]["labels"].keys():
            raise UsageError(
                f"The namespace {server.namespace} puts every Job into a default queue, which would start jobs before "
                "their inputs exist. Use a namespace with no LocalQueue named default, and set site.k8s.queue."
            )


def is_quota_full(error: RefusedError) -> bool:
    """Tell whether a quota on the number of objects is used up. Waiting helps, unless the quota is 0."""
    return "exceeded quota" in str(error) and not str(error).endswith("=0.")


def _check_claim(server: Api, site: Kubernetes, one_node: bool) -> None:
    claim = server.get("persistentvolumeclaims", site.claim)
    if claim is None:
        raise UsageError(
            f"The namespace {server.namespace} has no volume claim '{site.claim}'. Make one from k8s/volume.yaml, or "
            "name yours with site.k8s.claim."
        )
    usable_modes = {"ReadWriteMany", "ReadWriteOnce"} if one_node else {"ReadWriteMany"}
    if not usable_modes & set(claim["spec"]["accessModes"]):
        raise UsageError(
            f"The claim {site.claim} is {listing(claim['spec']['accessModes'])}, but pods on several nodes write to "
            "it. Use a ReadWriteMany claim, as in k8s/volume.yaml."
        )
