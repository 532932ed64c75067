"""The command and the environment with which any launcher starts the worker on a node. Pure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from runner.launch.jobs import WORKER_FOLDER, Job, JobStepLaunch
from runner.protocol.messages import WORKER_MODULE
from runner.stacks.images import runtimes

# These would let the user's shell change what a stack imports, or make each start compile it all again.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTHONOPTIMIZE", "VIRTUAL_ENV")


def worker(
    turn: JobStepLaunch, meeting: Sequence[str], defaults: Mapping[str, str], lifeline: bool = True
) -> list[str]:
    """Variables go on the command line, where they win over an image's own and no runtime evaluates them."""
    variables = {**defaults, "PYTHONNOUSERSITE": "1", **turn.variables}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(WORKER_FOLDER), variables.get("PYTHONPATH")]))
    command = ["env", *(f"{name}={value}" for name, value in variables.items())]
    if "=" in str(turn.python):  # env would take it for one more variable
        command += ["sh", "-c", 'exec "$@"', "sh"]
    return [
        *command,
        str(turn.python),
        "-s",
        "-m",
        WORKER_MODULE,
        "turn",
        str(turn.turn_file),
        *meeting,
        *["--lifeline"] * lifeline,
    ]


def entry(job: Job, turn: JobStepLaunch, names: Sequence[str] = ()) -> list[str]:
    """What enters the turn's container, with `names` passed on beside its secrets."""
    if turn.container is None:
        return []
    return runtimes.prefix(turn.container, str(job.root), passed(turn, names), gpus=job.device == "cuda")


def passed(turn: JobStepLaunch, names: Sequence[str]) -> list[str]:
    """The variables that enter the turn's container by name."""
    return list(dict.fromkeys([*names, *turn.passed, *turn.secrets]))


def environment(turn: JobStepLaunch, inherited: Mapping[str, str], names: Sequence[str] = ()) -> dict[str, str]:
    kept = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    return runtimes.environment(turn.container, kept, passed(turn, names)) | turn.secrets
