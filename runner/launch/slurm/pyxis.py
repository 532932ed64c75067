"""Keeps an image unpacked from one job step to the next. pyxis unpacks it for each step that names no container."""

from __future__ import annotations

import os
import re
import subprocess

from runner.config.record import digest
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.slurm import client
from runner.stacks.images import runtimes

# As `enroot list` shows ours. pyxis puts the job's id first where a site limits containers to their job.
_LISTED = re.compile(r"^pyxis_(?:\d+_)?qualify-(\d+)-\w+$", re.MULTILINE)
_REMOVE_EACH = 'for name; do enroot remove --force "$name"; done 2>/dev/null; true'  # not every node has every one


def container_name(job: Job, job_step: JobStepLaunch, slurm_id: str) -> str | None:
    """Name the container of a stack that has several of the job's steps. pyxis removes an unnamed one by itself.

    Two stacks never share a container, since a site may make it writable.
    """
    container = job_step.container
    if container is None or container.runtime != "pyxis":
        return None
    if any(option.startswith("--container-name") for option in container.options):
        return None
    stacks = [(other.container and other.container.image, other.python) for other in job.job_steps]
    stack = (container.image, job_step.python)
    if stacks.count(stack) == 1:
        return None
    restarts = os.environ.get("SLURM_RESTART_COUNT", "0")  # a requeue may have left one half unpacked
    return f"qualify-{slurm_id}-{digest([*stack, restarts])}"


def remove_containers(job: Job, slurm_id: str) -> None:
    """Remove the job's named containers from its nodes, and any that a killed job has left there."""
    if not any(container_name(job, job_step, slurm_id) for job_step in job.job_steps):
        return
    listed = _on_every_node(job, "enroot", "list")
    owners = {match[0]: match[1] for match in _LISTED.finditer(listed)}
    ended = {slurm_id} | _ended_jobs(set(owners.values()) - {slurm_id})
    _on_every_node(job, "sh", "-c", _REMOVE_EACH, "sh", *(name for name in owners if owners[name] in ended))


def _ended_jobs(slurm_ids: set[str]) -> set[str]:
    if not slurm_ids:
        return set()
    try:
        return slurm_ids - set(
            client.run("squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%A").split()
        )
    except client.SlurmError:
        return set()


def _on_every_node(job: Job, *program: str) -> str:
    # pyxis hides ENROOT_DATA_PATH and its like from enroot, which must look in the same folders here.
    exported = [
        name for name in runtimes.exported_to_pyxis(os.environ, []) if not re.fullmatch(r"ENROOT_\w+_PATH", name)
    ]
    srun = ["srun", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1"]
    srun.append(f"--export={','.join(exported)}")
    return subprocess.run([*srun, *program], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout
