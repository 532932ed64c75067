"""Turns the result of `doctor`'s job into checks of a site, with what to fix for the one that failed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from runner.formatting import listing
from runner.launch.jobs import Job, JobStepLaunch
from runner.plan.sizes import GIB
from runner.protocol.files import has_entry
from runner.protocol.layout import started_file
from runner.store.attempt import Attempt
from runner.store.job_exit import JobExit

_INTERFACES = "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class DoctorCheck:
    """One line of `doctor`'s output."""

    name: str
    passed: bool
    detail: str


def checks(job: Job, job_step: JobStepLaunch, job_exit: JobExit, attempt: Attempt) -> Iterator[DoctorCheck]:
    """Yields the checks in the order in which a job meets them, as far as this job got."""
    started = has_entry(job.folder, started_file(job_step.step_file).name)
    if job_exit.cause == "impossible" or (not started and job_exit.cause != "no_worker"):
        yield DoctorCheck("job", False, f"it {job_exit}.")
        return
    if _runs_in_a_pod(job_step):
        yield DoctorCheck("volume", True, "the job's files reach the claim, and come back")
    else:
        yield DoctorCheck("shared folder", True, f"the job writes to {job.root.parent}")
    if not started:
        yield DoctorCheck("runtime", False, f"{job_exit.detail} {_worker_start_hint(job_step)}")
        return
    yield from _worker_checks(job, job_step, attempt)


def _runs_in_a_pod(job_step: JobStepLaunch) -> bool:
    return job_step.container is not None and job_step.container.runtime == "pod"


def _worker_start_hint(job_step: JobStepLaunch) -> str:
    if _runs_in_a_pod(job_step):
        return "Check the image, and that site.k8s.user can read its Python."
    settings = "site.containers and site.slurm.modules" if job_step.container else "site.slurm.modules"
    return f"Check {settings}, and that the nodes see the runner's own Python and its cache (QUALIFY_CACHE)."


def _describe_runtime(job_step: JobStepLaunch) -> str:
    if job_step.container is None:
        return "with no container"
    return "in a pod" if _runs_in_a_pod(job_step) else f"with {job_step.container.runtime}"


def _worker_checks(job: Job, job_step: JobStepLaunch, attempt: Attempt) -> Iterator[DoctorCheck]:
    facts = attempt.facts
    error = " ".join(attempt.summary.split())[:400].rstrip(".")
    if facts.get("doing") == "importing the stack":
        yield DoctorCheck("runtime", False, f"the stack does not import ({error}). Check its pins or its image.")
        return
    yield DoctorCheck("runtime", True, f"the worker starts on every node, {_describe_runtime(job_step)}")

    if facts.get("doing") == "using its device" or ("device" not in facts and attempt.status != "hang"):
        yield DoctorCheck("devices", False, f"{error}.")
        return
    if "device" in facts:
        yield DoctorCheck("devices", True, f"{facts['device']}, {facts['memory_bytes'] / GIB:,.0f} GiB")
    if "locked_bytes" in facts:
        yield locked_memory(facts)

    if attempt.status != "ok":
        hint = f"Set {_INTERFACES} under site.env to an interface that joins the nodes; NCCL_DEBUG=INFO says more."
        yield DoctorCheck("all-reduce", False, f"{error}. {hint}")
        return
    yield DoctorCheck("all-reduce", True, f"{facts['backend']} gives the right sum across {listing(facts['hosts'])}")
    yield transport(facts, job.nodes)


def locked_memory(facts: Mapping[str, Any]) -> DoctorCheck:
    """Checks the limit on locked memory, which RDMA needs for its buffers."""
    limit = facts["locked_bytes"]
    if limit is None:
        return DoctorCheck("locked memory", True, "unlimited")
    amount = f"{limit / 2**20:,.2f} MiB"
    if not facts["rdma_devices"]:
        return DoctorCheck("locked memory", True, f"{amount}, and no RDMA device needs more")
    if limit < GIB:
        hint = "Raise `ulimit -l` on the nodes, or in a pod add IPC_LOCK as k8s/site/rdma.yaml does."
        return DoctorCheck("locked memory", False, f"{amount} is too little for RDMA. {hint}")
    return DoctorCheck("locked memory", True, amount)


def transport(facts: Mapping[str, Any], nodes: int) -> DoctorCheck:
    """Checks that NCCL did not fall back to sockets between nodes that have RDMA devices."""
    chosen = facts["transports"]
    if facts["backend"] != "nccl":
        return DoctorCheck("transport", True, "gloo over TCP, since the run is on the CPU")
    if "unknown" in chosen:
        return DoctorCheck("transport", False, "NCCL's log does not say which it chose. Unset NCCL_DEBUG and its like.")
    if "Socket" in chosen and nodes > 1 and facts["rdma_devices"]:
        hint = "Check NCCL_IB_HCA and NCCL_IB_DISABLE under site.env, and that the image has libibverbs."
        return DoctorCheck("transport", False, f"NCCL fell back to sockets, though there are RDMA devices. {hint}")
    if "Socket" in chosen and nodes > 1 and facts.get("rdma_ports"):
        cause = "the nodes have active RDMA ports, but the ranks have no device in /dev/infiniband"
        hint = (
            "For a pod, ask for one as k8s/site/rdma.yaml does. Elsewhere, check that ib_uverbs is loaded and that "
            "the container runtime does not hide /dev."
        )
        return DoctorCheck("transport", False, f"NCCL fell back to sockets: {cause}. {hint}")
    detail = f"NCCL chose {listing(chosen)}"
    if "Socket" in chosen and not facts["rdma_devices"]:
        detail += ", and the ranks see no RDMA device"
    return DoctorCheck("transport", True, detail)
