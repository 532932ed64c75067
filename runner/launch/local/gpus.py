"""The GPUs of this machine, found without torch. As in torch, AMD's count as `cuda` too."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from pathlib import Path

ROOT = Path("/")
# ROCm reads this before CUDA_VISIBLE_DEVICES, in which the launcher names each node's GPUs.
HIP_VISIBLE_DEVICES = "HIP_VISIBLE_DEVICES"

# By the name that the error gives it, the device files of an accelerator that the worker cannot train on.
_OTHER_ACCELERATORS = {
    "a Google TPU": "dev/accel[0-9]*",
    "an AWS Trainium or Inferentia": "dev/neuron[0-9]*",
    "a Huawei Ascend NPU": "dev/davinci[0-9]*",
    "a Cambricon MLU": "dev/cambricon_dev[0-9]*",
    "an Intel Gaudi": "sys/bus/pci/drivers/habanalabs/0000:*",
}
_INTEL = "0x8086"
_INTEGRATED_GRAPHICS = "0000:00:02.0"  # the PCI address of that in any Intel processor


def visible() -> list[str]:
    """List the GPUs that this process may use, named as in CUDA_VISIBLE_DEVICES."""
    count = _nvidia_count()
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not count:
        count = _amd_count()
        selection = os.environ.get(HIP_VISIBLE_DEVICES, selection)
    present = [str(index) for index in range(count)]
    if selection is None or not present:
        return present
    names = [name.strip() for name in selection.split(",")]
    return [name for name in names if name in present or name.startswith(("GPU-", "MIG-"))]


def other_accelerator() -> str | None:
    """Name an accelerator of this machine that the worker cannot train on, if there is one."""
    for name, pattern in _OTHER_ACCELERATORS.items():
        if any(ROOT.glob(pattern)):
            return name
    for node in ROOT.glob("dev/dri/renderD*"):
        card = ROOT / "sys/class/drm" / node.name / "device"
        if _text(card / "vendor").strip() == _INTEL and card.resolve().name != _INTEGRATED_GRAPHICS:
            return "an Intel GPU (XPU)"
    return None


def memory_gib() -> float | None:
    """Return the memory of the smallest GPU, or None if that cannot be told."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        result = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        return min(map(float, result.stdout.split())) / 1024
    banks = [_property(node / "mem_banks/0", "size_in_bytes") for node in _amd_nodes()]
    return min(banks) / 2**30 if banks and all(banks) else None


def _nvidia_count() -> int:
    try:
        result = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        # GPUs behind a missing tool or a broken driver still count, so that the worker says why it cannot use them.
        return len(list(ROOT.glob("dev/nvidia[0-9]*")))
    return len(re.findall(r"^GPU \d+", result.stdout, re.MULTILINE))


def _amd_count() -> int:
    """ROCR_VISIBLE_DEVICES hides GPUs from HIP, which numbers the rest from 0."""
    count = len(_amd_nodes())
    kept = os.environ.get("ROCR_VISIBLE_DEVICES")
    return count if kept is None else min(count, len([name for name in kept.split(",") if name.strip()]))


def _amd_nodes() -> list[Path]:
    """ROCm's driver lists CPUs and GPUs alike. A container is given only some of the GPUs' render nodes."""
    if not (ROOT / "dev/kfd").exists():
        return []
    return [
        node
        for node in ROOT.glob("sys/class/kfd/kfd/topology/nodes/*")
        if _property(node, "simd_count") and (ROOT / f"dev/dri/renderD{_property(node, 'drm_render_minor')}").exists()
    ]


def _property(node: Path, name: str) -> int:
    line = re.search(rf"^{name} (\d+)$", _text(node / "properties"), re.MULTILINE)
    return int(line[1]) if line else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii")
    except OSError:  # as for a GPU that this process may not use
        return ""
