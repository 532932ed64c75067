"""Every difference between the CPU and a GPU, which torch calls `cuda` whether it is NVIDIA's or AMD's.

torch is imported late, since a parent that spawns never needs it.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
from pathlib import Path
from typing import Any

from . import network
from .errors import UnusableError
from .host_memory import MemoryUse

_CUDA_ERROR_NOT_INITIALIZED = 3


def set_environment(device: str) -> None:
    """Sets the variables that choose the device. It must run before torch or DeepSpeed is imported."""
    os.environ["DS_ACCELERATOR"] = device
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # repeatable sums, and no thread pool to lose in a fork
    if device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic mode demands
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def can_fork(device: str) -> bool:
    """Whether a forked child could use the device. It cannot once the GPU's driver is initialised, as by an import."""
    if device != "cuda":
        return True
    import torch

    if torch.version.hip:  # ROCm opens this file as it starts
        return not any(os.path.realpath(link) == "/dev/kfd" for link in Path("/proc/self/fd").iterdir())
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_ERROR_NOT_INITIALIZED)


def select_device(device: str) -> None:
    """Makes this rank's GPU the current one. Raises `UnusableError` if torch cannot use it."""
    import torch

    if device != "cuda":
        return
    if not torch.cuda.is_available():
        toolkit = ", ".join(f"{name} {version}" for name, version in _toolkit().items())
        built_for = f"{toolkit}, and finds no usable GPU" if toolkit else "the CPU alone"
        raise UnusableError(
            f"the run is on GPUs, but torch {torch.__version__} was built for {built_for}. Pick a build that suits "
            "the GPU and its driver with baseline.torch_index=URL, or ask for the CPU with device=cpu."
        )
    local_rank = int(os.environ["LOCAL_RANK"])
    if local_rank >= torch.cuda.device_count():
        raise UnusableError(f"torch sees only {torch.cuda.device_count()} GPUs on this node. Lower procs_per_node.")
    torch.cuda.set_device(local_rank)


def synchronize(device: str) -> None:
    """Waits for all the work that is queued on the device."""
    if device == "cuda":
        import torch

        torch.cuda.synchronize()


def hardware(device: str) -> str:
    """The models of the GPU and CPU. Results and times from different hardware are never mixed."""
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = model[1] if model else platform.machine()
    return f"{describe(device)['device']} with {cpu}" if device == "cuda" else cpu


def libraries(device: str) -> dict[str, str]:
    """The versions of the GPU libraries that were loaded at run time, which no lock shows."""
    if device != "cuda":
        return {}
    import torch

    nccl = network.nccl_version() or ".".join(map(str, torch.cuda.nccl.version()))
    try:
        cudnn = str(torch.backends.cudnn.version())
    except RuntimeError as error:  # an older one on LD_LIBRARY_PATH, which training need never load
        cudnn = f"unusable ({str(error)[:160]})"
    if torch.version.hip:  # where torch answers for these two
        return {"RCCL": nccl, "MIOpen": cudnn} | _toolkit()
    return {"NCCL": nccl, "cuDNN": cudnn} | _toolkit() | _driver()


def _toolkit() -> dict[str, str]:
    """The version of CUDA or ROCm that torch was built for, under that name. Empty for a build for the CPU."""
    import torch

    versions = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    return {name: str(version) for name, version in versions.items() if version}


def _driver() -> dict[str, str]:
    version_file = Path("/proc/driver/nvidia/version")
    found = re.search(r"\s(\d{3}\.[\d.]+)\s", version_file.read_text()) if version_file.exists() else None
    return {"driver": found[1]} if found else {}


def allocated_bytes(device: str) -> MemoryUse | None:
    """The GPU memory that tensors hold. None on the CPU."""
    if device != "cuda":
        return None
    import torch

    return MemoryUse(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())


def describe(device: str) -> dict[str, Any]:
    """The device's name and its memory."""
    if device == "cuda":
        import torch

        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        return {"device": card.name, "memory_bytes": card.total_memory}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {"device": f"{platform.machine()} CPU", "memory_bytes": memory}
