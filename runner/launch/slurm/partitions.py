"""Reads what a partition offers from sinfo, and checks whether a job fits it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from runner.config.site import Slurm, slurm_minutes
from runner.errors import UsageError, choose_from
from runner.formatting import count
from runner.launch.jobs import Job

QUERY = ("sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%l|%G")
# Accelerators that neither CUDA nor ROCm drives, as sites name them in a GRES or in the type of a `gpu` GRES.
_OTHER_ACCELERATOR = re.compile(
    r"(?<![a-z])([xhtn]pu|intel|pvc|(gpu_)?max_?1\d{3}|gaudi|habana|hl_?-?\d{3}|neuron(core)?|trainium|inferentia"
    r"|trn\d|inf\d|ascend|910[a-c])(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Partition:
    """A partition's time limit and nodes."""

    name: str
    minutes: float
    gpus: list[int]  # the count on each node
    other_accelerators: tuple[str, ...] = ()  # as their GRES are written


class _NodeRow(NamedTuple):
    """One line of QUERY's output."""

    partition: str  # the default partition ends in *
    node: str
    time_limit: str
    gres: str


def parse(listing: str, site: Slurm, requested: str | None) -> Partition:
    """Read the requested partition, or else the default one, from the output of QUERY.

    Several partitions, separated by commas, count as one. Raises UsageError for an unknown partition or GPU type.
    """
    all_rows = [_NodeRow(*line.strip().split("|")) for line in listing.splitlines() if line.count("|") == 3]
    names = _partition_names(all_rows, requested)
    name = ",".join(names)
    rows = [row for row in all_rows if row.partition.rstrip("*") in names]
    gpus_by_node = {row.node: _count_gpus(row.gres, site.gpu_type) for row in rows}
    others = sorted({entry for row in rows for entry in _entries(row.gres) if _OTHER_ACCELERATOR.search(entry)})
    if site.gpu_type and not any(gpus_by_node.values()) and not _OTHER_ACCELERATOR.search(site.gpu_type):
        offered = ", ".join(sorted({_without_sockets(row.gres) or "no GPUs" for row in rows}))
        raise UsageError(f"No node of {name} has a {site.gpu_type} GPU. Set site.slurm.gpu_type by: {offered}.")
    minutes = min(slurm_minutes(row.time_limit) or math.inf for row in rows)
    return Partition(name, minutes, list(gpus_by_node.values()), tuple(others))


def check_fit(job: Job, site: Slurm, partition: Partition | None, wants_gpus: bool) -> None:
    """Raise UsageError if a job needs more nodes or GPUs than the site allows or the partition has."""
    if site.max_nodes and job.nodes > site.max_nodes:
        raise UsageError(
            f"A cell needs {job.nodes} nodes, above site.slurm.max_nodes={site.max_nodes}. Raise that, or "
            "lower matrix.nodes."
        )
    if partition is None:
        return
    gpus = job.procs_per_node if wants_gpus else 0
    if gpus > max(partition.gpus):
        kind = f"{site.gpu_type} GPU" if site.gpu_type else "GPU"
        raise UsageError(
            f"A cell needs {count(gpus, kind)} on each node, and those of the partition {partition.name} have at "
            f"most {max(partition.gpus)}. Lower procs_per_node, or set site.slurm.partition."
        )
    fitting = sum(node_gpus >= gpus for node_gpus in partition.gpus)
    if job.nodes > fitting:
        raise UsageError(
            f"A cell needs {job.nodes} nodes, and the partition {partition.name} has {fitting} that fit. Lower "
            "matrix.nodes, or set site.slurm.partition."
        )


def _partition_names(rows: list[_NodeRow], requested: str | None) -> list[str]:
    known = sorted({row.partition.rstrip("*") for row in rows})
    if requested:
        names = requested.split(",")
        for name in names:
            if name not in known:
                raise UsageError(f"The cluster has no partition '{name}'. {choose_from(name, known)}")
        return names
    for row in rows:
        if row.partition.endswith("*"):
            return [row.partition.rstrip("*")]
    raise UsageError(f"The cluster has no default partition. Set site.slurm.partition to one of: {', '.join(known)}.")


def _count_gpus(gres: str, gpu_type: str | None) -> int:
    """Count the GPUs of one type, or of any, in a GRES such as `gpu:a100:4(S:0-1),gpu:v100:2`."""
    usable = ",".join(entry for entry in _entries(gres) if not _OTHER_ACCELERATOR.search(entry))
    entries = re.findall(r"(?:^|,)gpu(?::([^:,]+))??:(\d+)(?=$|,)", usable)
    return sum(int(number) for kind, number in entries if gpu_type is None or gpu_type.lower() == kind.lower())


def _entries(gres: str) -> list[str]:
    return _without_sockets(gres).split(",")


def _without_sockets(gres: str) -> str:
    return re.sub(r"\([^)]*\)", "", gres)
