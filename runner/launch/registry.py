"""The launchers, by the name that `launcher=` takes."""

from __future__ import annotations

from collections.abc import Callable

from runner.launch.interface import Launcher
from runner.launch.k8s.launcher import KubernetesLauncher
from runner.launch.local import LocalLauncher
from runner.launch.slurm.launcher import SlurmLauncher
from runner.plan.site import Site

LAUNCHERS: dict[str, Callable[[Site], Launcher]] = {
    "local": LocalLauncher,
    "slurm": SlurmLauncher,
    "k8s": KubernetesLauncher,
}
