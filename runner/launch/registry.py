"""The launchers, by the name that `launcher=` takes."""

from __future__ import annotations

from collections.abc import Callable

from runner.config.site import Site
from runner.launch.interface import Launcher
from runner.launch.k8s.launcher import KubernetesLauncher
from runner.launch.local.launcher import LocalLauncher
from runner.launch.slurm.launcher import SlurmLauncher

LAUNCHERS: dict[str, Callable[[Site], Launcher]] = {
    "local": LocalLauncher,
    "slurm": SlurmLauncher,
    "k8s": KubernetesLauncher,
}
