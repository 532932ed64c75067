"""What runs on the batch host, outside any container: one job step for each turn."""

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
_SECRETS = "QUALIFY_JOB_SECRET"
_NODE = "SLURM_NODEID"
# Docker's containers live outside the job's control group, where the job's GPUs have their global numbers.
_GLOBAL_GPUS = 'CUDA_VISIBLE_DEVICES="${SLURM_STEP_GPUS:-$CUDA_VISIBLE_DEVICES}" exec "$@"'


def carrying_secrets(job: Job) -> dict[str, str]:
    return {_SECRETS: json.dumps([job_step.secrets for job_step in job.job_steps])}


def run(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and we would start the next turn
    job = Job.read(Path(folder))
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        print(f"{RESTARTED}. Tasks that were begun are passed over.", flush=True)
    first_node = submitit.JobEnvironment().hostnames[0]
    for job_step, secrets in zip(job.job_steps, json.loads(os.environ.pop(_SECRETS)), strict=True):
        _take(job, job_step.model_copy(update={"secrets": secrets}), first_node)
    output_wait.note(job)


def step(job: Job, job_step: JobStepLaunch, host: str, port: object, cpus: object) -> list[str]:
    srun = ["srun", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    runtime, names = job_step.container and job_step.container.runtime, _of_the_step(job, job_step)
    exported = ["ALL"]
    if runtime == "pyxis":  # which hands all that is exported to the container
        capabilities = ["NVIDIA_DRIVER_CAPABILITIES"] if job.device == "cuda" else []
        exported = runtimes.exported_to_pyxis(os.environ, [*command.passed(job_step, names), *capabilities])
    srun += ["--kill-on-bad-exit=1", f"--export={','.join(exported)}", "--label", f"--chdir={job.root}"]
    if job.device == "cuda" and runtime == "docker":
        srun += ["sh", "-c", _GLOBAL_GPUS, "sh"]
    meeting = [f"--node-from={_NODE}", f"--host={host}", "--listen=", f"--port={port}"]
    return [*srun, *command.entry(job, job_step, names), *command.worker(job_step, meeting, {})]


def _of_the_step(job: Job, job_step: JobStepLaunch) -> list[str]:
    """The variables that tell the worker its node and its GPUs."""
    if job.device != "cuda":
        return [_NODE]
    under_pyxis = job_step.container is not None and job_step.container.runtime == "pyxis"
    return [_NODE, "CUDA_VISIBLE_DEVICES", *(["NVIDIA_VISIBLE_DEVICES"] if under_pyxis else [])]


def _take(job: Job, job_step: JobStepLaunch, first_node: str) -> None:
    variables = command.environment(job_step, os.environ, _of_the_step(job, job_step))
    if job.device == "cuda":  # enroot wires GPUs in only where this is set, and most images do not set it
        variables = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} | variables
    with ports.reserve("") as port, (job.root / job_step.step_file.with_suffix(".log")).open("ab") as log:
        srun = step(job, job_step, first_node, port.getsockname()[1], os.environ.get("SLURM_CPUS_PER_TASK", 1))
        with subprocess.Popen(srun, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log) as running:
            print(f"{job_step.step_file}: srun exited with status {running.wait()}", flush=True)
