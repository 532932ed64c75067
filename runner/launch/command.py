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
    job_step: JobStepLaunch, meeting: Sequence[str], defaults: Mapping[str, str], lifeline: bool = True
) -> list[str]:
    """Variables go on the command line, where they win over an image's own and no runtime evaluates them."""
    variables = {**defaults, "PYTHONNOUSERSITE": "1", **job_step.variables}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(WORKER_FOLDER), variables.get("PYTHONPATH")]))
    command = ["env", *(f"{name}={value}" for name, value in variables.items())]
    if "=" in str(job_step.python):  # env would take it for one more variable
        command += ["sh", "-c", 'exec "$@"', "sh"]
    return [
        *command,
        str(job_step.python),
        "-s",
        "-m",
        WORKER_MODULE,
        "turn",
        str(job_step.step_file),
        *meeting,
        *["--lifeline"] * lifeline,
    ]


def entry(job: Job, job_step: JobStepLaunch, names: Sequence[str] = ()) -> list[str]:
    """What enters the turn's container, with `names` passed on beside its secrets."""
    if job_step.container is None:
        return []
    return runtimes.prefix(job_step.container, str(job.root), passed(job_step, names), gpus=job.device == "cuda")


def passed(job_step: JobStepLaunch, names: Sequence[str]) -> list[str]:
    """The variables that enter the turn's container by name."""
    return list(dict.fromkeys([*names, *job_step.passed, *job_step.secrets]))


def environment(job_step: JobStepLaunch, inherited: Mapping[str, str], names: Sequence[str] = ()) -> dict[str, str]:
    kept = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    return runtimes.environment(job_step.container, kept, passed(job_step, names)) | job_step.secrets
