"""What carries the collectives, and what RDMA needs of a process."""

from __future__ import annotations

import os
import re
import resource
from pathlib import Path
from typing import Any

_CAP_IPC_LOCK = 14
_LOG_READ = 1 << 22
_RDMA_DEVICES = Path("/dev/infiniband")
_RDMA_ADAPTERS = Path("/sys/class/infiniband")  # the node's, also in a container that was not given their devices


def capture_nccl_log(log: Path) -> None:
    """Has NCCL log which network it chose, which it says nowhere else. Call it before the first collective."""
    if os.environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(log.absolute()))
    elif (chosen := os.environ.get("NCCL_DEBUG_SUBSYS")) and not chosen.startswith("^"):
        os.environ["NCCL_DEBUG_SUBSYS"] = f"{chosen},INIT"


def transport(device: str) -> str | None:
    """What carries the collectives: `gloo`, `IB`, `Socket` or a plugin's name. None where NCCL has not said."""
    return read_log(_nccl_log())[0] if device == "cuda" else "gloo"


def nccl_version() -> str | None:
    """The version of the NCCL that was loaded, which need not be the one that torch was built with."""
    return read_log(_nccl_log())[1]


def read_log(log: str) -> tuple[str | None, str | None]:
    """The network and the version that an NCCL log names."""
    networks = re.findall(r"NCCL INFO Using network (.+?)\s*$", log, re.MULTILINE)
    version = re.search(r"[NR]CCL version (?:: )?(\S+)", log)
    return networks[-1] if networks else None, version[1] if version else None


def _nccl_log() -> str:
    named = os.environ.get("NCCL_DEBUG_FILE", "/proc/self/fd/1")
    log = Path(named.replace("%p", str(os.getpid())).replace("%h", os.uname().nodename.partition(".")[0]))
    if not log.is_file():
        return ""
    with log.open(errors="replace") as file:
        return file.read(_LOG_READ)


def describe() -> dict[str, Any]:
    """The limit on locked memory (None if there is none), this process's RDMA devices and its node's active ports."""
    held = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    unlimited = limit == resource.RLIM_INFINITY or (held and int(held[1], 16) >> _CAP_IPC_LOCK & 1)
    return {
        "locked_bytes": None if unlimited else limit,
        "rdma_devices": len(list(_RDMA_DEVICES.glob("uverbs*"))),
        "rdma_ports": sum(map(_is_active, _RDMA_ADAPTERS.glob("*/ports/*/state"))),
    }


def _is_active(port_state: Path) -> bool:
    try:
        return "ACTIVE" in port_state.read_text()
    except OSError:
        return False
