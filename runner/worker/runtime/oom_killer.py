"""Tells the kernel's out-of-memory killer from any other sender of SIGKILL."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def kill_count() -> int:
    """How many processes of our own control group the kernel has killed for memory so far."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):  # version 2, or version 1
                name = "memory.oom_control" if controllers else "memory.events"
                # A container sees its own group at the top.
                for path in (_CGROUPS / controllers / group.lstrip("/") / name, _CGROUPS / controllers / name):
                    if path.exists() and (found := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE)):
                        return int(found[1])
    return 0
