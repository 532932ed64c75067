"""Which modules each installed package has, and which of them a process has loaded."""

from __future__ import annotations

import re
import sys
from importlib import metadata
from pathlib import Path


def modules_by_package() -> dict[str, list[str]]:
    """By normalised package name, the top-level modules that it installs."""
    found: dict[str, list[str]] = {}
    for distribution in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        # An editable install lists none of its files, so its other records and its name are taken too.
        names = {name.replace("-", "_"), *(distribution.read_text("top_level.txt") or "").split()}
        names.update(re.findall(r"(?m)^(\w+)(?:/|\.py,|\.[\w.-]*so,)", distribution.read_text("RECORD") or ""))
        found.setdefault(name, sorted(names - {"__pycache__"}))
    return found


def loaded() -> list[str]:
    """The top-level modules that are imported, and those from whose folders a shared library such as NCCL is loaded."""
    names = {name.partition(".")[0] for name, module in list(sys.modules.items()) if module is not None}
    maps = Path("/proc/self/maps").read_text(errors="replace")
    names.update(re.findall(r"/(?:site|dist)-packages/(\w+)/", maps))
    return sorted(names - sys.stdlib_module_names)
