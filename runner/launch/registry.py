"""The launchers, by the name that `launcher=` takes."""

from __future__ import annotations

from collections.abc import Callable

from runner.launch.interface import Launcher
from runner.launch.local import LocalLauncher

LAUNCHERS: dict[str, Callable[[], Launcher]] = {"local": LocalLauncher}
