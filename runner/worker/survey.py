"""The first task on every stack: import it, and say what it runs on."""

from __future__ import annotations

import platform
from typing import Any

from . import devices
from .context import Context
from .versions import changes


def run(context: Context, spec: dict[str, Any]) -> None:
    made = changes.apply(context.device)
    context.recorder.write("facts", python=platform.python_version(), changes=made, **devices.describe(context.device))
