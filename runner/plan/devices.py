"""Chooses the device that the cells train on, and how many ranks each node runs."""

from __future__ import annotations

from typing import Literal

from runner.config.settings import Settings
from runner.errors import UsageError
from runner.plan.command import CommandTemplate
from runner.plan.matrix import Matrix

_FEWEST_THAT_SHARD = 2  # ranks on a node
_MOST_RANKS_PER_GPU_UNASKED = 4  # two nodes of two ranks, on one GPU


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
            raise UsageError(
                "device=cuda, but this machine shows no GPU. Check nvidia-smi or amd-smi, or use device=cpu."
            )
        if not _configured_procs_per_node(settings):
            raise UsageError("device=cuda, but the cluster lists no GPUs. Check the partition, or set procs_per_node=.")
        return "cuda"  # the cluster's scheduler will refuse the job if the GPUs do not exist
    return "cuda" if gpus and device != "cpu" else "cpu"


def choose_procs_per_node(
    settings: Settings, matrix: Matrix, template: CommandTemplate | None, device: str, gpus: int
) -> int:
    """Chooses the ranks on each node. The local launcher divides its GPUs among its simulated nodes."""
    if configured := _configured_procs_per_node(settings):
        return configured
    if device != "cuda":
        return _FEWEST_THAT_SHARD
    nodes_per_machine = 1
    if settings.launcher.name == "local":
        nodes_per_machine = max(int(nodes) for nodes in matrix.values("nodes"))
    if settings.ranks_per_gpu:
        return max(1, gpus * settings.ranks_per_gpu // nodes_per_machine)
    # A user's command may need the whole of a GPU's memory, so it gets no more ranks than it asks for.
    room = gpus if template else gpus * most_ranks_per_gpu(settings, template)
    fewest = _FEWEST_THAT_SHARD if _FEWEST_THAT_SHARD * nodes_per_machine <= room else 1
    return max(fewest, gpus // nodes_per_machine)


def most_ranks_per_gpu(settings: Settings, template: CommandTemplate | None) -> int:
    """Returns how many ranks may share a GPU, in a cell that has more ranks than the machine has GPUs."""
    if settings.ranks_per_gpu:
        return settings.ranks_per_gpu
    return 1 if why_ranks_cannot_share(settings, template) else _MOST_RANKS_PER_GPU_UNASKED


def why_ranks_cannot_share(settings: Settings, template: CommandTemplate | None) -> str | None:
    """Says why this run cannot put several ranks on one GPU, in words that follow `ranks_per_gpu=N`."""
    if settings.launcher.name != "local":
        return "needs launcher=local. On a cluster each rank gets a GPU of its own, so leave it out."
    if settings.timing.enabled:
        return "cannot be timed, since ranks that share a GPU wait for each other. Leave it out."
    if template and template.job.per == "node":
        return (
            "needs a command that runs once for each rank, since a launcher gives each of its ranks a GPU. "
            "Write command='python SCRIPT ...', without the launcher."
        )
    return None


def check_ranks_per_gpu(settings: Settings, template: CommandTemplate | None) -> None:
    """Raises UsageError if the user wants ranks to share a GPU in a run that cannot do that."""
    problem = why_ranks_cannot_share(settings, template)
    if problem and settings.ranks_per_gpu not in (None, 1):
        raise UsageError(f"ranks_per_gpu={settings.ranks_per_gpu} {problem}")


def _configured_procs_per_node(settings: Settings) -> int | None:
    return settings.procs_per_node or settings.site.procs_per_node
