"""A job as Kubernetes objects: a headless Service, which owns its Indexed Jobs and a Secret. Pure."""

from __future__ import annotations

import itertools
import json
import math
import shlex
import zlib
from collections.abc import Mapping, Sequence

import yaml

from runner.config.k8s_site import GPU_RESOURCES, Kubernetes
from runner.launch import command
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.k8s import pods
from runner.launch.k8s.in_pod import gate
from runner.launch.k8s.in_pod.gate import K8sObject
from runner.protocol.layout import started_file
from runner.stacks.images import in_pods

KEPT_MODELS = "qualify-models"  # a folder of the claim
QUEUE = "kueue.x-k8s.io/queue-name"
_NODE = "JOB_COMPLETION_INDEX"
_START_S = 1800  # for pulling images and for the last pod to be placed, beyond the time limit
_PORTS = range(20_000, 30_000)
# Succeeds if the worker started, however it ended, so that the next job step runs. If it never started the pod must
# fail, or the other nodes would wait for it.
_JOB_STEP_SCRIPT = (
    f'log=$1 started=$2; shift 2; "$@" 2>&1 | tee -a "$log.node-${_NODE}.log"; ls "${{log%/*}}" | grep -qxF "$started"'
)
# Each job step is an argument of its own, since Linux limits one argument to 128 KiB and a timed job has many steps.
_IN_ORDER_SCRIPT = 'for job_step; do eval "$job_step" || exit; done'


def run_of(job: Job) -> str:
    """Return the run's id, which labels its objects and names its folder on the claim."""
    return job.label.rpartition("-")[0]


def service(job: Job, site: Kubernetes) -> K8sObject:
    """Build the headless Service through which a job's pods find each other."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {gate.JOB: job.label}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(job, site), "spec": spec}


def secret(job: Job, site: Kubernetes, shell: Mapping[str, str]) -> K8sObject | None:
    """Build the Secret with a job's secret variables, or None if it has none. `shell` is the user's environment."""
    values = {
        _secret_key(job_step, name): value
        for job_step in job.job_steps
        for name, value in _secrets(job_step, site, shell).items()
    }
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": _metadata(job, site), "stringData": values}
    return body if values else None


def indexed_jobs(job: Job, site: Kubernetes, shell: Mapping[str, str]) -> list[K8sObject]:
    """Build the Indexed Jobs that run a job's steps in order. Each has one pod for each node.

    Without a queue there is one. Every step but the last is an init container, the only kind that hands its GPUs on.

    Kueue evicts a Job whose pods are not Ready in time, and a pod is not Ready while an init container runs. So under a
    queue each Job has one container, which runs as many steps as can share it. Each such part of the job waits for the
    one before. The last has the job's own name, which later jobs wait for.
    """
    numbers = range(len(job.job_steps))
    if not site.queue:
        containers = [_container(job, job.label, [number], site, shell) for number in numbers]
        return [_with_gate(_indexed_job(job, job.label, containers, site), job, site, previous=None)]

    groups = [list(group) for _, group in itertools.groupby(numbers, lambda number: _needs(job, number, site, shell))]
    names = [*(f"{job.label}-part{number}" for number in range(1, len(groups))), job.label]
    parts = []
    for name, previous, group in zip(names, [None, *names], groups, strict=False):
        part = _indexed_job(job, name, [_container(job, name, group, site, shell)], site)
        parts.append(_with_gate(part, job, site, previous))
    return parts


def _needs(job: Job, number: int, site: Kubernetes, shell: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """What job steps must agree on to share a container: one stack must not see another's secrets."""
    job_step = job.job_steps[number]
    return _image(job_step), _secrets(job_step, site, shell)


def _indexed_job(job: Job, name: str, containers: Sequence[K8sObject], site: Kubernetes) -> K8sObject:
    *earlier, last = containers
    # Pods share their node's cores whatever they request, so a timed job keeps all our others off its nodes.
    others = {gate.ROLE: "training"} if job.timed else {gate.JOB: job.label}
    anti_affinity = {"labelSelector": {"matchLabels": others}, "topologyKey": "kubernetes.io/hostname"}
    size = _mebibytes(site.shared_memory_gb) if site.shared_memory_gb else None
    pod = {
        "subdomain": job.label,
        "activeDeadlineSeconds": _deadline_s(site),  # the Job's own would count the wait for a node
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [anti_affinity]}},
        "volumes": [
            pods.claim(site),
            pods.merge({}, {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": size}}),
        ],
        "initContainers": earlier or None,
        "containers": [last],
    }
    shape = {"completionMode": "Indexed", "completions": job.nodes, "parallelism": job.nodes}
    manifest = pods.job(pods.labels(run_of(job), "training", job.label), pod, site, **shape)
    return pods.merge(manifest, {"metadata": {"name": name}})


def _with_gate(manifest: K8sObject, job: Job, site: Kubernetes, previous: str | None) -> K8sObject:
    """Suspend a Job that must wait, or else hand it to the queue. `previous` names the job's part before this one."""
    queue = {QUEUE: site.queue} if site.queue else {}
    if previous:
        waits: K8sObject = {"after": [previous], "queue": queue, "same_nodes": "required" if job.timed else "preferred"}
    elif job.after or (job.nodes > 1 and not queue):
        waits = {"after": [f"{run_of(job)}-{name}" for name in job.after], "queue": queue}
    else:
        return pods.merge(manifest, {"metadata": {"labels": queue}})
    return pods.merge(
        manifest, {"metadata": {"annotations": {gate.GATE: json.dumps(waits)}}, "spec": {"suspend": True}}
    )


def owned_by(body: K8sObject, owner: K8sObject) -> K8sObject:
    """Add an owner reference, so that the object is deleted with its owner."""
    metadata = owner["metadata"]
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": metadata["name"],
        "uid": metadata["uid"],
    }
    return pods.merge(body, {"metadata": {"ownerReferences": [reference]}})


def text(job: Job, site: Kubernetes, shell: Mapping[str, str]) -> str:
    """Render a job's manifests as YAML, without the Secret."""
    # The trip through JSON keeps YAML from making anchors for shared objects.
    objects = json.loads(json.dumps([service(job, site), *indexed_jobs(job, site, shell)]))
    return yaml.safe_dump_all(objects, sort_keys=False, explicit_start=True, allow_unicode=True, width=120)


def _step_command(job: Job, job_name: str, number: int, site: Kubernetes) -> list[str]:
    job_step = job.job_steps[number]
    # Each job step has its own port, so that a node that is ahead cannot join another stack's ranks. The port depends
    # on the job too, since a pod may use its host's network.
    port = _PORTS[(zlib.crc32(job.label.encode()) + number) % len(_PORTS)]
    host = f"{job_name}-0.{job.label}" if job.nodes > 1 else "127.0.0.1"
    listen = "" if job.nodes > 1 else host
    rendezvous = [f"--node-from={_NODE}", f"--host={host}", f"--listen={listen}", f"--port={port}"]
    worker = command.worker(job_step, [*rendezvous, f"--wait={_deadline_s(site)}"], {}, exit_with_stdin=False)
    files = [str(job_step.step_file.with_suffix("")), started_file(job_step.step_file).name]
    return ["sh", "-c", _JOB_STEP_SCRIPT, "sh", *files, *worker]


def _container(
    job: Job, job_name: str, numbers: Sequence[int], site: Kubernetes, shell: Mapping[str, str]
) -> K8sObject:
    """Build the container that runs the job steps with these numbers, in the Job named `job_name`."""
    job_step = job.job_steps[numbers[0]]
    commands = [_step_command(job, job_name, number, site) for number in numbers]
    in_order = commands[0] if len(commands) == 1 else ["sh", "-c", _IN_ORDER_SCRIPT, "sh", *map(shlex.join, commands)]
    mounts = [{"name": "claim", "mountPath": str(in_pods.ROOT), "subPath": run_of(job)}]
    if site.keep_models:
        mounts.append({"name": "claim", "mountPath": str(in_pods.MODELS), "subPath": KEPT_MODELS})
    mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    manifest = pods.container(
        job_step.step_file.stem,
        _image(job_step),
        in_order,
        site,
        workingDir=str(in_pods.RUN),
        env=[
            pods.secret_variable(name, job.label, _secret_key(job_step, name))
            for name in _secrets(job_step, site, shell)
        ],
        resources=_resources(job, site),
        volumeMounts=mounts,
    )
    return pods.merge(manifest, site.container_patch)


def _image(job_step: JobStepLaunch) -> str:
    return job_step.container.image if job_step.container else "IMAGE"


def _resources(job: Job, site: Kubernetes) -> K8sObject:
    """The CPU has no limit, since throttling would distort step times."""
    limits = {site.gpu_resource or GPU_RESOURCES[0]: str(job.procs_per_node)} if job.placement.on_gpus else {}
    if site.memory_gb_per_proc:
        limits["memory"] = _mebibytes(site.memory_gb_per_proc * job.procs_per_node)
    limits |= site.resources
    cpus = job.procs_per_node * (site.cpus_per_proc or job.placement.cpus_per_rank)
    return {"requests": {"cpu": f"{math.ceil(1000 * cpus)}m"} | limits, "limits": limits or None}


def _secrets(job_step: JobStepLaunch, site: Kubernetes, shell: Mapping[str, str]) -> dict[str, str]:
    return {
        name: shell[name] for name in job_step.passed if name in shell and name not in site.secrets
    } | job_step.secrets


def _secret_key(job_step: JobStepLaunch, name: str) -> str:
    return f"{job_step.step_file.stem}.{name}"


def _metadata(job: Job, site: Kubernetes) -> K8sObject:
    return {"name": job.label, "labels": site.labels | pods.labels(run_of(job), "training", job.label)}


def _deadline_s(site: Kubernetes) -> int:
    return 60 * site.time_limit + _START_S


def _mebibytes(gibibytes: float) -> str:
    return f"{math.ceil(1024 * gibibytes)}Mi"
