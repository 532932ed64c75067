"""What `doctor`'s job shows of a site: each check that was reached, and what to fix at the first that failed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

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
    yield Check("shared folder", True, f"the job writes to {job.root.parent}")

    runtime = turn.container.runtime if turn.container else "no container"
    if not started:
        cure = "site.containers and site.slurm.modules" if turn.container else "site.slurm.modules"
        detail = f"Check {cure}, and that the nodes see the runner's own Python and its cache (QUALIFY_CACHE)."
        yield Check("runtime", False, f"{ending.detail} {detail}")
        return
    facts, trouble = attempt.facts, " ".join(attempt.summary.split())[:400].rstrip(".")
    if facts.get("doing") == "importing the stack":
        yield Check("runtime", False, f"the stack does not import ({trouble}). Check its pins or its image.")
        return
    yield Check("runtime", True, f"the worker starts on every node, with {runtime}")

    if "device" not in facts and attempt.status != "hang":
        yield Check("devices", False, f"{trouble}.")
        return
    if "device" in facts:
        yield Check("devices", True, f"{facts['device']}, {facts['memory_bytes'] / GIB:,.0f} GiB")
    if attempt.status == "ok":
        yield Check("all-reduce", True, f"{facts['backend']} gives the right sum across {listing(facts['hosts'])}")
    else:
        cure = f"Set {_INTERFACES} under site.env to an interface that joins the nodes; NCCL_DEBUG=INFO says more."
        yield Check("all-reduce", False, f"{trouble}. {cure}")
