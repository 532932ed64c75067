"""Compiles one of DeepSpeed's ops for a stack, before any cell's clock starts."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Any

from ...protocol.input_facts import write_facts
from ..compat import patches, support
from ..context import Context

_PREBUILT = "QUALIFY_PREBUILT_OPS"  # set by docker/Dockerfile


def run(context: Context, spec: dict[str, Any]) -> None:
    """Builds the op that the spec names, and marks its folder as complete."""
    patches.apply(context.device)
    builder = support.op_builder(spec["builder"])
    if prebuilt := os.environ.get(_PREBUILT):
        _copy_prebuilt(Path(prebuilt), builder.name)
    builder.load()
    Path(spec["folder"]).mkdir(parents=True, exist_ok=True)
    write_facts(Path(spec["folder"]))


def _copy_prebuilt(prebuilt: Path, name: str) -> None:
    """Copies an op that the image has prebuilt, if this CPU can run it.

    torch must write where it loads from, and an image is read-only. ninja then finds nothing left to do.
    """
    target = Path(os.environ["TORCH_EXTENSIONS_DIR"], name)
    if target.exists() or not (prebuilt / name).is_dir():
        return
    if _cpu_features(prebuilt / "cpuinfo") <= _cpu_features(Path("/proc/cpuinfo")):  # it is built with -march=native
        shutil.copytree(prebuilt / name, target)


def _cpu_features(cpuinfo: Path) -> set[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)$", cpuinfo.read_text(), re.MULTILINE)
    vector = ("avx", "sse", "amx", "fma", "f16c", "bmi", "asimd", "sve", "bf16", "i8mm")
    return {feature for feature in (listed[1].split() if listed else []) if feature.startswith(vector)}
