"""What `doctor`'s job shows of a site: each check that was reached, and what to fix at the first that failed."""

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
    name: str
    passed: bool
    detail: str


def checks(job: Job, job_step: JobStepLaunch, job_exit: JobExit, attempt: Attempt) -> Iterator[DoctorCheck]:
    started = has_entry(job.folder, started_file(job_step.step_file).name)
    if job_exit.cause == "impossible" or not (started or job_exit.cause == "no_worker"):
        yield DoctorCheck("job", False, f"it {job_exit}.")
        return
    runtime = job_step.container.runtime if job_step.container else "no container"
    if runtime == "pod":
        yield DoctorCheck("volume", True, "the job's files reach the claim, and come back")
    else:
        yield DoctorCheck("shared folder", True, f"the job writes to {job.root.parent}")

    if not started and runtime == "pod":
        yield DoctorCheck(
            "runtime", False, f"{job_exit.detail} Check the image, and that site.k8s.user can read its Python."
        )
        return
    if not started:
        cure = "site.containers and site.slurm.modules" if job_step.container else "site.slurm.modules"
        detail = f"Check {cure}, and that the nodes see the runner's own Python and its cache (QUALIFY_CACHE)."
        yield DoctorCheck("runtime", False, f"{job_exit.detail} {detail}")
        return
    facts, trouble = attempt.facts, " ".join(attempt.summary.split())[:400].rstrip(".")
    if facts.get("doing") == "importing the stack":
        yield DoctorCheck("runtime", False, f"the stack does not import ({trouble}). Check its pins or its image.")
        return
    yield DoctorCheck(
        "runtime", True, f"the worker starts on every node, {'in a pod' if runtime == 'pod' else f'with {runtime}'}"
    )

    if facts.get("doing") == "using its device" or ("device" not in facts and attempt.status != "hang"):
        yield DoctorCheck("devices", False, f"{trouble}.")
        return
    if "device" in facts:
        yield DoctorCheck("devices", True, f"{facts['device']}, {facts['memory_bytes'] / GIB:,.0f} GiB")
    if "locked_bytes" in facts:
        yield locked_memory(facts)
    if attempt.status == "ok":
        yield DoctorCheck(
            "all-reduce", True, f"{facts['backend']} gives the right sum across {listing(facts['hosts'])}"
        )
        yield transport(facts, job.nodes)
    else:
        cure = f"Set {_INTERFACES} under site.env to an interface that joins the nodes; NCCL_DEBUG=INFO says more."
        yield DoctorCheck("all-reduce", False, f"{trouble}. {cure}")


def locked_memory(facts: Mapping[str, Any]) -> DoctorCheck:
    """RDMA registers its buffers as locked memory."""
    if (limit := facts["locked_bytes"]) is None:
        return DoctorCheck("locked memory", True, "unlimited")
    said = f"{limit / 2**20:,.2f} MiB"
    if facts["rdma_devices"] and limit < GIB:
        cure = "Raise `ulimit -l` on the nodes, or in a pod add IPC_LOCK as k8s/site/rdma.yaml does."
        return DoctorCheck("locked memory", False, f"{said} is too little for RDMA. {cure}")
    return DoctorCheck(
        "locked memory", True, said if facts["rdma_devices"] else f"{said}, and no RDMA device needs more"
    )


def transport(facts: Mapping[str, Any], nodes: int) -> DoctorCheck:
    chosen = facts["transports"]
    if facts["backend"] != "nccl":
        return DoctorCheck("transport", True, "gloo over TCP, since the run is on the CPU")
    if "unknown" in chosen:
        return DoctorCheck("transport", False, "NCCL's log does not say which it chose. Unset NCCL_DEBUG and its like.")
    if "Socket" in chosen and nodes > 1 and facts["rdma_devices"]:
        cure = "Check NCCL_IB_HCA and NCCL_IB_DISABLE under site.env, and that the image has libibverbs."
        return DoctorCheck("transport", False, f"NCCL fell back to sockets, though there are RDMA devices. {cure}")
    without = ", and the ranks see no RDMA device" * ("Socket" in chosen and not facts["rdma_devices"])
    return DoctorCheck("transport", True, f"NCCL chose {listing(chosen)}{without}")
