"""The GPUs of this machine, found without torch."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path


def visible() -> list[str]:
    """List the GPUs that this process may use, named as in CUDA_VISIBLE_DEVICES."""
    present = [str(index) for index in range(_count())]
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not present:
        return present
    names = [name.strip() for name in selection.split(",")]
    return [name for name in names if name in present or name.startswith(("GPU-", "MIG-"))]


def memory_gib() -> float | None:
    """Return the memory of the smallest GPU, or None if nvidia-smi cannot tell."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        return min(map(float, result.stdout.split())) / 1024
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _count() -> int:
    try:
        result = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        # GPUs behind a missing tool or a broken driver still count, so that the worker says why it cannot use them.
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    return len(re.findall(r"^GPU \d+", result.stdout, re.MULTILINE))
