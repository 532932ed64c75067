"""Every difference between CPU and CUDA. torch is imported late, since a parent that spawns never needs it."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from pathlib import Path
from typing import Any

from . import network
from .errors import UnusableError

_CUDA_ERROR_NOT_INITIALIZED = 3


def set_environment(device: str) -> None:
    """Must run before torch or DeepSpeed is imported."""
    os.environ["DS_ACCELERATOR"] = device
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # repeatable sums, and no thread pool to lose in a fork
    if device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic mode demands
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def can_fork(device: str) -> bool:
    """A child cannot use CUDA once its parent has initialised the driver, as some libraries do when imported."""
    if device != "cuda":
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_ERROR_NOT_INITIALIZED)


def share_a_gpu(rank: int, local_rank: int) -> None:
    """Makes this rank look like a host of its own with one GPU. Must run before CUDA is initialised.

    NCCL refuses two ranks on one GPU of one host, and the libraries take LOCAL_RANK for the number of the GPU.
    """
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[local_rank % len(gpus)]
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", LOCAL_SIZE="1")


def claim(device: str) -> None:
    import torch

    if device != "cuda":
        return
    if not torch.cuda.is_available():
        built_for = f"CUDA {torch.version.cuda}, and finds no usable GPU" if torch.version.cuda else "the CPU alone"
        raise UnusableError(
            f"the run is on GPUs, but torch {torch.__version__} was built for {built_for}. Pick a build that suits "
            "the driver with baseline.torch_index=URL, or ask for the CPU with device=cpu."
        )
    local_rank = int(os.environ["LOCAL_RANK"])
    if local_rank >= torch.cuda.device_count():
        raise UnusableError(f"torch sees only {torch.cuda.device_count()} GPUs on this node. Lower procs_per_node.")
    torch.cuda.set_device(local_rank)


def backend(device: str) -> str:
    return "nccl" if device == "cuda" else "gloo"


def synchronize(device: str) -> None:
    if device == "cuda":
        import torch

        torch.cuda.synchronize()


def hardware(device: str) -> str:
    """Results and times from different hardware are never mixed."""
    listed = re.search(r"^(?:model name|CPU part)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = listed[1] if listed else platform.machine()
    return f"{describe(device)['device']} with {cpu}" if device == "cuda" else cpu


def libraries(device: str) -> dict[str, str]:
    """Those that were loaded at run time, and that no lock shows."""
    if device != "cuda":
        return {}
    import torch

    nccl = network.nccl_version() or ".".join(map(str, torch.cuda.nccl.version()))
    try:
        cudnn = str(torch.backends.cudnn.version())
    except RuntimeError as error:  # an older one on LD_LIBRARY_PATH, which training need never load
        cudnn = f"unusable ({str(error)[:160]})"
    return {"NCCL": nccl, "cuDNN": cudnn, "CUDA": str(torch.version.cuda)} | _driver()


def _driver() -> dict[str, str]:
    told = Path("/proc/driver/nvidia/version")
    found = re.search(r"\s(\d{3}\.[\d.]+)\s", told.read_text()) if told.exists() else None
    return {"driver": found[1]} if found else {}


def held_bytes(device: str) -> tuple[int, int] | None:
    """By tensors on the GPU: now, and at the most."""
    if device != "cuda":
        return None
    import torch

    return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()


def describe(device: str) -> dict[str, Any]:
    if device == "cuda":
        import torch

        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        return {"device": card.name, "memory_bytes": card.total_memory}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {"device": f"{platform.machine()} CPU", "memory_bytes": memory}
