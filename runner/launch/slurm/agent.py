"""The program that runs on the batch host, outside any container. It starts each job step with srun."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import submitit

from runner.launch import command, ports
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.slurm import client, output_wait, pyxis
from runner.stacks.images import node_devices, runtimes

RESTARTED = "Slurm has started this job again"
_SECRETS_VARIABLE = "QUALIFY_JOB_SECRET"
_NODE_VARIABLE = "SLURM_NODEID"
_POLL_S = 0.1


def secrets_variable(job: Job) -> dict[str, str]:
    """Pack the job's secrets into one environment variable, which sbatch hands on to `run`."""
    return {_SECRETS_VARIABLE: json.dumps([job_step.secrets for job_step in job.job_steps])}


def run(folder: str) -> None:
    """Run the job stored in `folder`. This is the function that submitit calls inside the allocation."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, so we would go on to the next job step
    job = Job.read(Path(folder))
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        print(f"{RESTARTED}. Tasks that had already started are skipped.", flush=True)
    host = _address_of(submitit.JobEnvironment().hostnames[0])
    slurm_id = os.environ["SLURM_JOB_ID"]
    secrets_by_step = json.loads(os.environ.pop(_SECRETS_VARIABLE))
    job_steps = [
        job_step.model_copy(update={"secrets": secrets})
        for job_step, secrets in zip(job.job_steps, secrets_by_step, strict=True)
    ]
    for at_once in [job_steps] if job.together else [[job_step] for job_step in job_steps]:
        _run_job_steps(job, at_once, host, slurm_id)
    output_wait.write_listing(job)
    pyxis.remove_containers(job, slurm_id)


def srun_command(
    job: Job, job_step: JobStepLaunch, host: str, port: object, cpus: object, slurm_id: str, unset: Sequence[str] = ()
) -> list[str]:
    """Build the srun command that starts a job step's worker on every node.

    The nodes meet at `host` and `port`. The worker does not get Slurm's variables in `unset`.
    """
    slurm_variables = _slurm_variables(job, job_step)
    exported = ["ALL"]
    if _uses_pyxis(job_step):  # it hands every exported variable to the container
        names = command.container_variables(job_step, slurm_variables)
        if job.placement.on_gpus:
            names.append("NVIDIA_DRIVER_CAPABILITIES")
        exported = runtimes.exported_to_pyxis(os.environ, names)

    srun = ["srun", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    srun += ["--kill-on-bad-exit=1", f"--export={','.join(exported)}", "--label", f"--chdir={job.root}"]
    if job.together:
        srun.append("--overlap")
    if container_name := pyxis.container_name(job, job_step, slurm_id):
        srun.append(f"--container-name={container_name}")
    srun += command.container_prefix(job, job_step, slurm_variables)
    if unset:
        srun += ["env", *(f"--unset={name}" for name in unset)]
    rendezvous = [f"--node-from={_NODE_VARIABLE}", f"--host={host}", "--listen=", f"--port={port}"]
    return [*srun, *command.worker(job_step, rendezvous, {})]


def _uses_pyxis(job_step: JobStepLaunch) -> bool:
    return job_step.container is not None and job_step.container.runtime == "pyxis"


def _slurm_variables(job: Job, job_step: JobStepLaunch) -> list[str]:
    """Name the variables that tell the worker its node and its GPUs."""
    names = [_NODE_VARIABLE]
    if job.placement.on_gpus:
        names.append("CUDA_VISIBLE_DEVICES")
    if _uses_pyxis(job_step):
        names.append("NVIDIA_VISIBLE_DEVICES")
    return names


def _repeated_gpu_selections(job: Job) -> tuple[str, ...]:
    """Slurm names a job's GPUs in every vendor's variable by default, and ROCm would apply one on top of another."""
    if job.placement.on_gpus and "ROCR_VISIBLE_DEVICES" in os.environ and node_devices.has_amd_gpus():
        return ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    return ()


def _address_of(node: str) -> str:
    """Ask Slurm how it reaches a node, since a node's name need not be a host name."""
    try:
        address = re.search(r"\bNodeAddr=(\S+)", client.run("scontrol", "show", "node", node))
    except client.SlurmError:  # a site may hide its nodes from users
        return node
    return address[1] if address else node


def _run_job_steps(job: Job, job_steps: list[JobStepLaunch], host: str, slurm_id: str) -> None:
    """Run them at once. If one fails, the others would wait for it, so they are ended by closing their input."""
    with contextlib.ExitStack() as running:
        processes = [running.enter_context(_started(job, job_step, host, slurm_id)) for job_step in job_steps]
        statuses = [process.poll() for process in processes]
        while None in statuses and not any(statuses):
            time.sleep(_POLL_S)
            statuses = [process.poll() for process in processes]
    for job_step, process in zip(job_steps, processes, strict=True):
        print(f"{job_step.step_file}: srun exited with status {process.returncode}", flush=True)


@contextlib.contextmanager
def _started(job: Job, job_step: JobStepLaunch, host: str, slurm_id: str) -> Iterator[subprocess.Popen[bytes]]:
    variables = command.environment(job_step, os.environ, _slurm_variables(job, job_step))
    if _uses_pyxis(job_step):
        variables |= node_devices.enroot_variables(job.placement.on_gpus, variables)
    cpus = os.environ.get("SLURM_CPUS_PER_TASK", 1)
    with ports.reserve("") as port, (job.root / job_step.step_file.with_suffix(".log")).open("ab") as log:
        srun = srun_command(job, job_step, host, port.getsockname()[1], cpus, slurm_id, _repeated_gpu_selections(job))
        with subprocess.Popen(srun, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log) as process:
            yield process
