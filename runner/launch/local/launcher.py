"""Runs jobs on this machine, over loopback. Each simulated node is a parent process with ranks of its own."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from runner.config.site import Site
from runner.errors import UsageError
from runner.launch import command, exit_diagnosis, ports
from runner.launch.interface import JobStatus
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.local import gpus
from runner.protocol.exit_codes import is_from_outside
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit

_LOOPBACK = "127.0.0.1"


@dataclass
class _LocalJob:
    """A submitted job and what it holds on this machine."""

    job: Job
    remaining_steps: list[JobStepLaunch]
    status: JobStatus = field(default_factory=lambda: JobStatus("queued"))
    slots: list[str] = field(default_factory=list)  # its cores or GPUs
    node_processes: list[subprocess.Popen[bytes]] = field(default_factory=list)
    ports: list[socket.socket] = field(default_factory=list)
    killed: JobExit | None = None  # set once a worker has been killed from outside


class LocalLauncher:
    """The `Launcher` for this machine. Jobs run side by side only while each rank has a core or a GPU to itself."""

    queues = False

    def __init__(self, site: Site | None = None) -> None:
        self._jobs: list[_LocalJob] = []
        self._adopted: dict[str, JobStatus] = {}
        self._slots = {"cpu": [str(core) for core in os.sched_getaffinity(0)], "cuda": gpus.visible()}

    def gpus(self) -> int:
        """Count the visible GPUs. Raises UsageError if there is only an accelerator that cannot be used."""
        if not self._slots["cuda"] and (other := gpus.other_accelerator()):
            raise UsageError(
                f"This machine has {other}, and the runner trains only on NVIDIA's and AMD's GPUs. A run on its CPU "
                "would say nothing about that accelerator. To have one all the same, add device=cpu."
            )
        return len(self._slots["cuda"])

    def time_limit_s(self) -> None:
        """Local jobs have no time limit."""
        return

    def overlaps_steps(self) -> bool:
        """Nothing here keeps a process from a core or a GPU."""
        return True

    def check(self, jobs: Collection[Job]) -> None:
        """Do nothing: the plan has already set aside the cells that need more GPUs than there are."""

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        """Render each job's commands, one line for each job step and node."""
        return [self._script(job) for job in jobs]

    def submit(self, job: Job) -> None:
        """Queue the job. poll() starts it."""
        self._jobs.append(_LocalJob(job, list(job.job_steps)))

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        """Note the status of another command's jobs. Local jobs die with the command that started them."""
        for job in jobs:
            if not watched:
                status = JobStatus("ended", job_exit=JobExit(cause="cancelled", detail="its controller was stopped"))
            elif exit_diagnosis.step_logs(job, job.job_steps[0]):
                status = JobStatus("running")
            else:
                status = JobStatus("queued")
            self._adopted[job.name] = status

    def poll(self) -> dict[str, JobStatus]:
        """Start the jobs and job steps that are due, and return every job's status."""
        for local in self._jobs:
            if local.status.state == "queued":
                self._admit_if_room(local)
            if local.status.state == "running":
                _advance(local)
        return self._adopted | {local.job.name: local.status for local in self._jobs}

    def cancel(self, only: str | None = None) -> None:
        """Stop the processes of the job named `only`, or else of every job."""
        for local in self._jobs:
            if local.status.state != "ended" and only in (None, local.job.name):
                _end_job_step(local)
                local.status = JobStatus("ended", job_exit=JobExit(cause="cancelled"))

    def close(self, run: RunFolder) -> None:
        """Do nothing: a local job leaves nothing to clean up."""

    def _script(self, job: Job) -> str:
        lines = []
        for job_step in job.job_steps:
            for node in range(job.nodes):
                lines.append(shlex.join(_node_command(job, job_step, node, "PORT", self._slots[job.device])))
        return "\n".join(lines)

    def _admit_if_room(self, local: _LocalJob) -> None:
        job = local.job
        if any(other.job.name in job.after and other.status.state != "ended" for other in self._jobs):
            return
        running = [other for other in self._jobs if other.status.state == "running"]
        if any(other.job.timed for other in running):
            return
        taken = {slot for other in running for slot in other.slots}
        slots = self._slots[job.device]
        free = [slot for slot in slots if slot not in taken]
        needed = min(job.nodes * job.procs_per_node, len(slots))
        must_be_free = len(slots) if job.timed else needed
        if len(free) >= must_be_free:
            local.status = JobStatus("running")
            local.slots = free[:needed]


def _advance(local: _LocalJob) -> None:
    """Once the current job step is over, or one of its nodes has failed, start the next step or end the job."""
    exit_codes = [process.poll() for process in local.node_processes]
    if None in exit_codes and not any(exit_codes):
        return
    signals = [-code for code in exit_codes if code and is_from_outside(code)]
    if signals:
        local.killed = JobExit(cause="cancelled", detail=f"a worker was ended by signal {signals[0]}")
    _end_job_step(local)
    if not local.remaining_steps:
        local.status = JobStatus("ended", job_exit=local.killed or exit_diagnosis.exit_of_finished_job(local.job))
    while local.remaining_steps and (local.job.together or not local.node_processes):
        _start_job_step(local, local.remaining_steps.pop(0))


def _start_job_step(local: _LocalJob, job_step: JobStepLaunch) -> None:
    job = local.job
    local.ports.append(ports.reserve(_LOOPBACK))
    inherited = {name: value for name, value in os.environ.items() if name != gpus.HIP_VISIBLE_DEVICES}
    for node in range(job.nodes):
        with (job.root / job_step.step_file.with_suffix(f".node-{node}.log")).open("ab") as log:
            process = subprocess.Popen(
                _node_command(job, job_step, node, local.ports[-1].getsockname()[1], local.slots),
                cwd=job.root,
                env=command.environment(job_step, inherited),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the controller to handle
            )
        local.node_processes.append(process)


def _node_command(job: Job, job_step: JobStepLaunch, node: int, port: object, slots: list[str]) -> list[str]:
    if job_step.container:
        job_step = job_step.model_copy(update={"container": job_step.container.outside_a_job()})
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if job.placement.on_gpus:
        defaults["CUDA_VISIBLE_DEVICES"] = ",".join(job.placement.gpus_of_node(slots, node, job.procs_per_node))
    rendezvous = [f"--node={node}", f"--host={_LOOPBACK}", f"--listen={_LOOPBACK}", f"--port={port}"]
    return [*command.container_prefix(job, job_step), *command.worker(job_step, rendezvous, defaults)]


def _end_job_step(local: _LocalJob) -> None:
    """Stop the node processes. Each exits when its standard input is closed, and its ranks die with it."""
    while local.node_processes:
        process = local.node_processes.pop()
        try:
            process.communicate(timeout=5)  # which lets a container runtime clean up
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        if process.returncode:  # a library's import may have been waiting for a program, such as a compiler
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    while local.ports:
        local.ports.pop().close()
