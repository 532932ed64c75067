"""Where a job's ranks compute: the device, the backend of their collectives, and which GPU each rank gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Placement:
    """A launcher gives each node `gpus_of_node`, and the worker gives each rank its `rank_variables`."""

    device: Device
    shares_gpus: bool = False  # the job has more ranks than GPUs

    @property
    def on_gpus(self) -> bool:
        """Whether the ranks need GPUs."""
        return self.device == "cuda"

    @property
    def backend(self) -> str:
        """The backend of `torch.distributed`."""
        return "nccl" if self.on_gpus else "gloo"

    @property
    def cpus_per_rank(self) -> int:
        """What a cluster is asked for, unless the site says otherwise."""
        return 4 if self.on_gpus else 1

    def gpus_of_node(self, gpus: Sequence[str], node: int, procs_per_node: int) -> list[str]:
        """The part of a job's GPUs that one node uses. The ranks take them in order, and go round if they share."""
        first_rank = node * procs_per_node
        if not self.shares_gpus:
            return list(gpus[first_rank : first_rank + procs_per_node])
        return list(dict.fromkeys(gpus[rank % len(gpus)] for rank in range(first_rank, first_rank + procs_per_node)))

    def rank_variables(self, gpus_of_node: Sequence[str], rank: int, local_rank: int) -> dict[str, str]:
        """The environment variables that a rank needs beside torchrun's. They must be set before CUDA is initialised.

        A rank that shares a GPU is made to look like a host of its own with one GPU. NCCL refuses two ranks on one GPU
        of one host, and the libraries take LOCAL_RANK for the number of the GPU.
        """
        if not self.shares_gpus:
            return {}
        return {
            "CUDA_VISIBLE_DEVICES": gpus_of_node[local_rank % len(gpus_of_node)],
            "NCCL_HOSTID": f"rank-{rank}",
            "NCCL_NET": "Socket",
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "LOCAL_SIZE": "1",
        }
