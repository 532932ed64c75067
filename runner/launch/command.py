"""Builds the command line and environment that start the worker on a node, for every launcher."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from runner.launch.jobs import WORKER_FOLDER, Job, JobStepLaunch
from runner.protocol.messages import WORKER_MODULE
from runner.stacks.images import runtimes

# These would let the user's shell change what a stack imports, or make each start compile it all again.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTHONOPTIMIZE", "VIRTUAL_ENV")


def worker(
    job_step: JobStepLaunch, rendezvous: Sequence[str], defaults: Mapping[str, str], exit_with_stdin: bool = True
) -> list[str]:
    """Build the command that runs one job step's worker on one node.

    `rendezvous` holds the worker's options for finding the other nodes. `defaults` are environment variables that the
    job step's own override. With `exit_with_stdin`, the worker dies when its standard input is closed.

    Variables go on the command line, where they override an image's own and no container runtime evaluates them.
    """
    variables = {**defaults, "PYTHONNOUSERSITE": "1", **job_step.variables}
    python_path = [str(WORKER_FOLDER)]
    if variables.get("PYTHONPATH"):
        python_path.append(variables["PYTHONPATH"])
    variables["PYTHONPATH"] = os.pathsep.join(python_path)

    command = ["env", *(f"{name}={value}" for name, value in variables.items())]
    if "=" in str(job_step.python):  # env would take it for one more variable
        command += ["sh", "-c", 'exec "$@"', "sh"]
    command += [str(job_step.python), "-s", "-m", WORKER_MODULE, "turn", str(job_step.step_file), *rendezvous]
    if exit_with_stdin:
        command.append("--lifeline")
    return command


def container_prefix(job: Job, job_step: JobStepLaunch, extra_names: Sequence[str] = ()) -> list[str]:
    """Build the words that go before a command to run it in the job step's container. Empty if it has none."""
    if job_step.container is None:
        return []
    names = container_variables(job_step, extra_names)
    return runtimes.prefix(job_step.container, str(job.root), names, gpus=job.placement.on_gpus)


def container_variables(job_step: JobStepLaunch, extra_names: Sequence[str]) -> list[str]:
    """Name the environment variables that the job step's container gets from outside, secrets included."""
    return list(dict.fromkeys([*extra_names, *job_step.passed, *job_step.secrets]))


def environment(
    job_step: JobStepLaunch, inherited: Mapping[str, str], extra_names: Sequence[str] = ()
) -> dict[str, str]:
    """Build the environment of the process that starts a job step. Secrets go here, never on the command line."""
    kept = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    return runtimes.environment(job_step.container, kept, container_variables(job_step, extra_names)) | job_step.secrets
