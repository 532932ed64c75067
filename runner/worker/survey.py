"""The first task on every stack: import it, and say what it runs on."""

from __future__ import annotations

import platform
from typing import Any

from . import devices, versions
from .context import Context


def run(context: Context, spec: dict[str, Any]) -> None:
    changes = versions.adapt(context.device)
    context.recorder.write(
        "facts", python=platform.python_version(), changes=changes, **devices.describe(context.device)
    )
