"""What carries the collectives, and what RDMA needs of a process."""

from __future__ import annotations

import os
import re
import resource
import tempfile
from pathlib import Path
from typing import Any

_CAP_IPC_LOCK = 14
_RDMA_DEVICES = Path("/dev/infiniband")


def listen_to_nccl() -> None:
    """Must run before the first collective. NCCL says which network it chose only in its log."""
    if os.environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET")
        os.environ["NCCL_DEBUG_FILE"] = str(Path(tempfile.gettempdir(), f"nccl-{os.getpid()}.log"))


def transport(device: str) -> str | None:
    """Such as `IB`, `Socket` or a plugin's name. None where NCCL has not said."""
    if device != "cuda":
        return "gloo"
    named = os.environ.get("NCCL_DEBUG_FILE", "/proc/self/fd/1")
    log = Path(named.replace("%p", str(os.getpid())).replace("%h", os.uname().nodename.partition(".")[0]))
    return chosen_network(log.read_text(errors="replace")) if log.is_file() else None


def chosen_network(log: str) -> str | None:
    found = re.findall(r"NCCL INFO Using network (.+?)\s*$", log, re.MULTILINE)
    return found[-1] if found else None


def describe() -> dict[str, Any]:
    """`locked_bytes` is None where there is no limit, as for a process that holds IPC_LOCK."""
    held = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    unlimited = limit == resource.RLIM_INFINITY or (held and int(held[1], 16) >> _CAP_IPC_LOCK & 1)
    return {"locked_bytes": None if unlimited else limit, "rdma_devices": len(list(_RDMA_DEVICES.glob("uverbs*")))}
