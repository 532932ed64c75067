"""The GPUs of this machine, found without torch."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path


def visible() -> list[str]:
    """Their names as CUDA_VISIBLE_DEVICES takes them."""
    present = [str(index) for index in range(_count())]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    names = [name.strip() for name in chosen.split(",")]
    return [name for name in names if name in present or name.startswith(("GPU-", "MIG-"))]


def memory_gib() -> float | None:
    """Of the smallest."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        return min(map(float, listed.stdout.split())) / 1024
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _count() -> int:
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        # GPUs behind a missing tool or a broken driver still count, so that the worker says why it cannot use them.
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    return len(re.findall(r"^GPU \d+", listed.stdout, re.MULTILINE))
