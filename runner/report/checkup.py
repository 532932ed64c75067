"""What `doctor`'s job shows of a site: each check that was reached, and what to fix at the first that failed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from runner.launch.jobs import Job, Start
from runner.plan.sizes import GIB
from runner.prose import listing
from runner.store.attempt import Attempt
from runner.store.ending import Ending
from runner.store.folder import holds
from runner.worker.protocol import started_file

_INTERFACES = "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def checks(job: Job, turn: Start, ending: Ending, attempt: Attempt) -> Iterator[Check]:
    started = holds(job.folder, started_file(turn.turn_file).name)
    if ending.cause == "impossible" or not (started or ending.cause == "no_worker"):
        yield Check("job", False, f"it {ending}.")
        return
    runtime = turn.container.runtime if turn.container else "no container"
    if runtime == "pod":
        yield Check("volume", True, "the job's files reach the claim, and come back")
    else:
        yield Check("shared folder", True, f"the job writes to {job.root.parent}")

    if not started and runtime == "pod":
        yield Check("runtime", False, f"{ending.detail} Check the image, and that site.k8s.user can read its Python.")
        return
    if not started:
        cure = "site.containers and site.slurm.modules" if turn.container else "site.slurm.modules"
        detail = f"Check {cure}, and that the nodes see the runner's own Python and its cache (QUALIFY_CACHE)."
        yield Check("runtime", False, f"{ending.detail} {detail}")
        return
    facts, trouble = attempt.facts, " ".join(attempt.summary.split())[:400].rstrip(".")
    if facts.get("doing") == "importing the stack":
        yield Check("runtime", False, f"the stack does not import ({trouble}). Check its pins or its image.")
        return
    yield Check(
        "runtime", True, f"the worker starts on every node, {'in a pod' if runtime == 'pod' else f'with {runtime}'}"
    )

    if facts.get("doing") == "using its device" or ("device" not in facts and attempt.status != "hang"):
        yield Check("devices", False, f"{trouble}.")
        return
    if "device" in facts:
        yield Check("devices", True, f"{facts['device']}, {facts['memory_bytes'] / GIB:,.0f} GiB")
    if "locked_bytes" in facts:
        yield locked_memory(facts)
    if attempt.status == "ok":
        yield Check("all-reduce", True, f"{facts['backend']} gives the right sum across {listing(facts['hosts'])}")
        yield transport(facts, job.nodes)
    else:
        cure = f"Set {_INTERFACES} under site.env to an interface that joins the nodes; NCCL_DEBUG=INFO says more."
        yield Check("all-reduce", False, f"{trouble}. {cure}")


def locked_memory(facts: Mapping[str, Any]) -> Check:
    """RDMA registers its buffers as locked memory."""
    if (limit := facts["locked_bytes"]) is None:
        return Check("locked memory", True, "unlimited")
    said = f"{limit / 2**20:,.2f} MiB"
    if facts["rdma_devices"] and limit < GIB:
        cure = "Raise `ulimit -l` on the nodes, or in a pod add IPC_LOCK as k8s/site/rdma.yaml does."
        return Check("locked memory", False, f"{said} is too little for RDMA. {cure}")
    return Check("locked memory", True, said if facts["rdma_devices"] else f"{said}, and no RDMA device needs more")


def transport(facts: Mapping[str, Any], nodes: int) -> Check:
    chosen = facts["transports"]
    if facts["backend"] != "nccl":
        return Check("transport", True, "gloo over TCP, since the run is on the CPU")
    if "unknown" in chosen:
        return Check("transport", False, "NCCL's log does not say which it chose. Unset NCCL_DEBUG and its like.")
    if "Socket" in chosen and nodes > 1 and facts["rdma_devices"]:
        cure = "Check NCCL_IB_HCA and NCCL_IB_DISABLE under site.env, and that the image has libibverbs."
        return Check("transport", False, f"NCCL fell back to sockets, though there are RDMA devices. {cure}")
    without = ", and the ranks see no RDMA device" * ("Socket" in chosen and not facts["rdma_devices"])
    return Check("transport", True, f"NCCL chose {listing(chosen)}{without}")
