"""Every difference between CPU and CUDA. torch is imported late, since a parent that spawns never needs it."""

from __future__ import annotations

import os
import platform
from typing import Any

from .refusals import UnusableError


def set_environment(device: str) -> None:
    """Must run before torch or DeepSpeed is imported."""
    os.environ["DS_ACCELERATOR"] = device
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # repeatable sums, and no thread pool to lose in a fork
    if device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic mode demands
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def claim(device: str, local_rank: int) -> None:
    import torch

    if device != "cuda":
        return
    if not torch.cuda.is_available():
        built_for = f"CUDA {torch.version.cuda}, and finds no usable GPU" if torch.version.cuda else "the CPU alone"
        raise UnusableError(
            f"the run is on GPUs, but torch {torch.__version__} was built for {built_for}. Pick a build that suits "
            "the driver with baseline.torch_index=URL, or ask for the CPU with device=cpu."
        )
    if local_rank >= torch.cuda.device_count():
        raise UnusableError(f"torch sees only {torch.cuda.device_count()} GPUs on this node. Lower procs_per_node.")
    torch.cuda.set_device(local_rank)


def backend(device: str) -> str:
    return "nccl" if device == "cuda" else "gloo"


def synchronize(device: str) -> None:
    if device == "cuda":
        import torch

        torch.cuda.synchronize()


def describe(device: str) -> dict[str, Any]:
    if device == "cuda":
        import torch

        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        return {"device": card.name, "memory_bytes": card.total_memory}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {"device": f"{platform.machine()} CPU", "memory_bytes": memory}
