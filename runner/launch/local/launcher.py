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
from runner.launch import command, exit_diagnosis, ports
from runner.launch.interface import JobStatus
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.local import gpus
from runner.protocol.exit_codes import is_from_outside
from runner.protocol.messages import SHARED_GPUS
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit

_LOOPBACK = "127.0.0.1"


@dataclass
class _Run:
    job: Job
    job_steps: list[JobStepLaunch]
    job_status: JobStatus = field(default_factory=lambda: JobStatus("queued"))
    slots: list[str] = field(default_factory=list)
    parents: list[subprocess.Popen[bytes]] = field(default_factory=list)
    ports: list[socket.socket] = field(default_factory=list)
    killed: JobExit | None = None


class LocalLauncher:
    """Jobs run side by side only while each rank has a core, or a GPU, to itself."""

    queues = False

    def __init__(self, site: Site | None = None) -> None:
        self._runs: list[_Run] = []
        self._adopted: dict[str, JobStatus] = {}
        self._slots = {"cpu": [str(core) for core in os.sched_getaffinity(0)], "cuda": gpus.visible()}

    def gpus(self) -> int:
        return len(self._slots["cuda"])

    def time_limit_s(self) -> None:
        return None

    def check(self, jobs: Collection[Job]) -> None:
        """The plan has already set aside the cells that need more GPUs than there are."""

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        return [
            "\n".join(
                shlex.join(_command(job, job_step, node, "PORT", self._slots[job.device]))
                for job_step in job.job_steps
                for node in range(job.nodes)
            )
            for job in jobs
        ]

    def submit(self, job: Job) -> None:
        self._runs.append(_Run(job, list(job.job_steps)))

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        gone = JobStatus("ended", job_exit=JobExit(cause="cancelled", detail="its controller was stopped"))
        for job in jobs:
            begun = bool(exit_diagnosis.step_logs(job, job.job_steps[0]))
            self._adopted[job.name] = JobStatus("running" if begun else "queued") if watched else gone

    def poll(self) -> dict[str, JobStatus]:
        for run in self._runs:
            if run.job_status.state == "queued":
                self._admit(run)
            if run.job_status.state == "running":
                self._advance(run)
        return self._adopted | {run.job.name: run.job_status for run in self._runs}

    def cancel(self, only: str | None = None) -> None:
        for run in self._runs:
            if run.job_status.state != "ended" and only in (None, run.job.name):
                _end_job_step(run)
                run.job_status = JobStatus("ended", job_exit=JobExit(cause="cancelled"))

    def close(self, run: RunFolder) -> None:
        """Nothing outlasts a job."""

    def _admit(self, run: _Run) -> None:
        if any(other.job.name in run.job.after and other.job_status.state != "ended" for other in self._runs):
            return
        running = [other for other in self._runs if other.job_status.state == "running"]
        taken = {slot for other in running for slot in other.slots}
        slots = self._slots[run.job.device]
        free = [slot for slot in slots if slot not in taken]
        needed = min(run.job.nodes * run.job.procs_per_node, len(slots))
        if len(free) >= (len(slots) if run.job.timed else needed) and not any(one.job.timed for one in running):
            run.job_status, run.slots = JobStatus("running"), free[:needed]

    def _advance(self, run: _Run) -> None:
        codes = [parent.poll() for parent in run.parents]
        if None in codes and not any(codes):
            return
        if signals := [-code for code in codes if code and is_from_outside(code)]:
            run.killed = JobExit(cause="cancelled", detail=f"a worker was ended by signal {signals[0]}")
        _end_job_step(run)
        if not run.job_steps:
            run.job_status = JobStatus("ended", job_exit=run.killed or exit_diagnosis.exit_of_finished_job(run.job))
        while run.job_steps and (run.job.together or not run.parents):
            _start_job_step(run, run.job_steps.pop(0))


def _start_job_step(run: _Run, job_step: JobStepLaunch) -> None:
    job = run.job
    run.ports.append(ports.reserve(_LOOPBACK))
    for node in range(job.nodes):
        with (job.root / job_step.step_file.with_suffix(f".node-{node}.log")).open("ab") as log:
            parent = subprocess.Popen(
                _command(job, job_step, node, run.ports[-1].getsockname()[1], run.slots),
                cwd=job.root,
                env=command.environment(job_step, os.environ),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the controller to handle
            )
        run.parents.append(parent)


def _command(job: Job, job_step: JobStepLaunch, node: int, port: object, slots: list[str]) -> list[str]:
    if job_step.container:
        job_step = job_step.model_copy(update={"container": job_step.container.outside_a_job()})
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if job.device == "cuda":
        defaults |= _gpu_variables(job, node, slots)
    meeting = [f"--node={node}", f"--host={_LOOPBACK}", f"--listen={_LOOPBACK}", f"--port={port}"]
    return [*command.entry(job, job_step), *command.worker(job_step, meeting, defaults)]


def _gpu_variables(job: Job, node: int, slots: list[str]) -> dict[str, str]:
    """The job's ranks take its GPUs in order, and begin again at the first when there are too few."""
    ranks = range(node * job.procs_per_node, (node + 1) * job.procs_per_node)
    own = dict.fromkeys(slots[rank % len(slots)] for rank in ranks)
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(own)}
    if job.nodes * job.procs_per_node > len(slots):
        variables[SHARED_GPUS] = "1"
    return variables


def _end_job_step(run: _Run) -> None:
    """A parent dies when its standard input is closed, and its ranks die with it."""
    while run.parents:
        parent = run.parents.pop()
        try:
            parent.communicate(timeout=5)  # which lets a container runtime clean up
        except subprocess.TimeoutExpired:
            parent.kill()
            parent.wait()
        if parent.returncode:  # a library's import may have been waiting for a program, such as a compiler
            with contextlib.suppress(OSError):
                os.killpg(parent.pid, signal.SIGKILL)
    while run.ports:
        run.ports.pop().close()
