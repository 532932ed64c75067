"""What a partition offers, as sinfo tells it, and whether a job fits it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from runner.config.site import Slurm, slurm_minutes
from runner.errors import UsageError, choose_from
from runner.formatting import count
from runner.launch.jobs import Job

QUERY = ("sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%l|%G")


@dataclass(frozen=True)
class Partition:
    name: str
    minutes: float
    gpus: list[int]  # on each node


def parse(listing: str, site: Slurm, asked: str | None) -> Partition:
    """The default partition where none is asked for. Several, with commas between, count as one."""
    rows = [line.strip().split("|") for line in listing.splitlines() if line.count("|") == 3]
    known = sorted({name.rstrip("*") for name, *_ in rows})
    chosen = asked.split(",") if asked else [name.rstrip("*") for name, *_ in rows if name.endswith("*")][:1]
    for name in chosen:
        if name not in known:
            raise UsageError(f"The cluster has no partition '{name}'. {choose_from(name, known)}")
    if not chosen:
        raise UsageError(
            f"The cluster has no default partition. Set site.slurm.partition to one of: {', '.join(known)}."
        )
    own = [row for row in rows if row[0].rstrip("*") in chosen]
    gpus = {node: _gpus(resources, site.gpu_type) for _, node, _, resources in own}
    if site.gpu_type and not any(gpus.values()):
        has = ", ".join(sorted({re.sub(r"\([^)]*\)", "", row[3]) or "no GPUs" for row in own}))
        raise UsageError(f"No node of {','.join(chosen)} has a {site.gpu_type} GPU. Set site.slurm.gpu_type by: {has}.")
    return Partition(
        ",".join(chosen), min(slurm_minutes(limit) or math.inf for _, _, limit, _ in own), list(gpus.values())
    )


def check_fit(job: Job, site: Slurm, partition: Partition | None, wants_gpus: bool) -> None:
    if job.nodes > (site.max_nodes or job.nodes):
        raise UsageError(
            f"A cell needs {job.nodes} nodes, above site.slurm.max_nodes={site.max_nodes}. Raise that, or "
            "lower matrix.nodes."
        )
    if partition is None:
        return
    gpus = job.procs_per_node * wants_gpus
    if gpus > max(partition.gpus):
        kind = f"{site.gpu_type} GPU" if site.gpu_type else "GPU"
        raise UsageError(
            f"A cell needs {count(gpus, kind)} on each node, and those of the partition {partition.name} have at "
            f"most {max(partition.gpus)}. Lower procs_per_node, or set site.slurm.partition."
        )
    if job.nodes > (fitting := sum(has >= gpus for has in partition.gpus)):
        raise UsageError(
            f"A cell needs {job.nodes} nodes, and the partition {partition.name} has {fitting} that fit. Lower "
            "matrix.nodes, or set site.slurm.partition."
        )


def _gpus(resources: str, wanted: str | None) -> int:
    """From such as `gpu:a100:4(S:0-1),gpu:v100:2`."""
    found = re.findall(r"(?:^|,)gpu(?::([^:,]+))??:(\d+)(?=$|,)", re.sub(r"\([^)]*\)", "", resources))
    return sum(int(count) for kind, count in found if wanted is None or wanted.lower() == kind.lower())
