"""Chooses the device that the cells train on, and how many ranks each node runs."""

from __future__ import annotations

from typing import Literal

from runner.config.settings import Settings
from runner.errors import UsageError
from runner.plan.command import CommandTemplate
from runner.plan.matrix import Matrix

_CPU_PROCS_PER_NODE = 2


def needs_gpu_count(settings: Settings) -> bool:
    """Tells whether planning depends on how many GPUs a machine has, which can be slow to find out."""
    device = settings.device or settings.site.device
    cluster_size_is_set = settings.launcher.name != "local" and bool(_configured_procs_per_node(settings))
    return device == "auto" or (device == "cuda" and not cluster_size_is_set)


def choose_device(settings: Settings, gpus: int) -> Literal["cpu", "cuda"]:
    """Chooses the device for machines with `gpus` GPUs. Raises UsageError for `device=cuda` without any."""
    device = settings.device or settings.site.device
    if device == "cuda" and not gpus:
        if settings.launcher.name == "local":
            raise UsageError("device=cuda, but this machine shows no GPU. Check nvidia-smi, or use device=cpu.")
        if not _configured_procs_per_node(settings):
            raise UsageError("device=cuda, but the cluster lists no GPUs. Check the partition, or set procs_per_node=.")
        return "cuda"  # the cluster's scheduler will refuse the job if the GPUs do not exist
    return "cuda" if gpus and device != "cpu" else "cpu"


def choose_procs_per_node(settings: Settings, matrix: Matrix, device: str, gpus: int) -> int:
    """Chooses the ranks on each node. The local launcher divides its GPUs among its simulated nodes."""
    if configured := _configured_procs_per_node(settings):
        return configured
    if device != "cuda":
        return _CPU_PROCS_PER_NODE
    nodes_per_machine = 1
    if settings.launcher.name == "local":
        nodes_per_machine = max(int(nodes) for nodes in matrix.values("nodes"))
    return max(1, gpus * settings.ranks_per_gpu // nodes_per_machine)


def check_ranks_per_gpu(settings: Settings, template: CommandTemplate | None) -> None:
    """Raises UsageError if ranks are to share a GPU in a run that cannot do that."""
    if settings.ranks_per_gpu == 1:
        return
    setting = f"ranks_per_gpu={settings.ranks_per_gpu}"
    if settings.launcher.name != "local":
        raise UsageError(
            f"{setting} needs launcher=local. On a cluster each rank gets a GPU of its own, so leave it out."
        )
    if settings.timing.enabled:
        raise UsageError(f"{setting} cannot be timed, since ranks that share a GPU wait for each other. Leave it out.")
    if template and template.job.per == "node":
        raise UsageError(
            f"{setting} needs a command that runs once for each rank, since a launcher gives each of its ranks a GPU. "
            "Write command='python SCRIPT ...', without the launcher."
        )


def _configured_procs_per_node(settings: Settings) -> int | None:
    return settings.procs_per_node or settings.site.procs_per_node
