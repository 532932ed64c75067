"""The program that runs on the batch host, outside any container. It starts each job step with srun."""

from __future__ import annotations

import json
import os
import signal
import subprocess
from pathlib import Path

import submitit

from runner.launch import command, ports
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.slurm import output_wait
from runner.stacks.images import runtimes

RESTARTED = "Slurm has started this job again"
_SECRETS_VARIABLE = "QUALIFY_JOB_SECRET"
_NODE_VARIABLE = "SLURM_NODEID"
# Docker's containers live outside the job's control group, where the job's GPUs have their global numbers.
_GLOBAL_GPUS = 'CUDA_VISIBLE_DEVICES="${SLURM_STEP_GPUS:-$CUDA_VISIBLE_DEVICES}" exec "$@"'


def secrets_variable(job: Job) -> dict[str, str]:
    """Pack the job's secrets into one environment variable, which sbatch hands on to `run`."""
    return {_SECRETS_VARIABLE: json.dumps([job_step.secrets for job_step in job.job_steps])}


def run(folder: str) -> None:
    """Run the job stored in `folder`. This is the function that submitit calls inside the allocation."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, so we would go on to the next job step
    job = Job.read(Path(folder))
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        print(f"{RESTARTED}. Tasks that had already started are skipped.", flush=True)
    first_node = submitit.JobEnvironment().hostnames[0]
    secrets_by_step = json.loads(os.environ.pop(_SECRETS_VARIABLE))
    for job_step, secrets in zip(job.job_steps, secrets_by_step, strict=True):
        _run_job_step(job, job_step.model_copy(update={"secrets": secrets}), first_node)
    output_wait.write_listing(job)


def srun_command(job: Job, job_step: JobStepLaunch, host: str, port: object, cpus: object) -> list[str]:
    """Build the srun command that starts a job step's worker on every node. The nodes meet at `host` and `port`."""
    runtime = job_step.container.runtime if job_step.container else None
    slurm_variables = _slurm_variables(job, job_step)
    exported = ["ALL"]
    if runtime == "pyxis":  # it hands every exported variable to the container
        names = command.container_variables(job_step, slurm_variables)
        if job.placement.on_gpus:
            names.append("NVIDIA_DRIVER_CAPABILITIES")
        exported = runtimes.exported_to_pyxis(os.environ, names)

    srun = ["srun", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    srun += ["--kill-on-bad-exit=1", f"--export={','.join(exported)}", "--label", f"--chdir={job.root}"]
    if job.placement.on_gpus and runtime == "docker":
        srun += ["sh", "-c", _GLOBAL_GPUS, "sh"]
    rendezvous = [f"--node-from={_NODE_VARIABLE}", f"--host={host}", "--listen=", f"--port={port}"]
    return [*srun, *command.container_prefix(job, job_step, slurm_variables), *command.worker(job_step, rendezvous, {})]


def _slurm_variables(job: Job, job_step: JobStepLaunch) -> list[str]:
    """Name the variables that tell the worker its node and its GPUs."""
    names = [_NODE_VARIABLE]
    if job.placement.on_gpus:
        names.append("CUDA_VISIBLE_DEVICES")
        if job_step.container is not None and job_step.container.runtime == "pyxis":
            names.append("NVIDIA_VISIBLE_DEVICES")
    return names


def _run_job_step(job: Job, job_step: JobStepLaunch, first_node: str) -> None:
    variables = command.environment(job_step, os.environ, _slurm_variables(job, job_step))
    if job.placement.on_gpus:  # enroot exposes GPUs only if this is set, and most images do not set it
        variables = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} | variables
    with ports.reserve("") as port, (job.root / job_step.step_file.with_suffix(".log")).open("ab") as log:
        srun = srun_command(job, job_step, first_node, port.getsockname()[1], os.environ.get("SLURM_CPUS_PER_TASK", 1))
        with subprocess.Popen(srun, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log) as process:
            print(f"{job_step.step_file}: srun exited with status {process.wait()}", flush=True)
