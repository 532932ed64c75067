"""Runs jobs on this machine, over loopback. Each simulated node is a parent process with ranks of its own."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from dataclasses import dataclass, field

from runner.launch import gpus
from runner.launch.interface import Job, JobState, Start
from runner.worker.protocol import PACKAGE

_LOOPBACK = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# These would let the user's shell change what a stack imports, or make each start compile it all again.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTHONOPTIMIZE", "VIRTUAL_ENV")


@dataclass
class _Run:
    job: Job
    turns: list[Start]
    state: JobState = "queued"
    slots: list[str] = field(default_factory=list)
    parents: list[subprocess.Popen[bytes]] = field(default_factory=list)


class LocalLauncher:
    """Jobs run side by side only while each rank has a core, or a GPU, to itself."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._slots = {"cpu": [str(core) for core in range(cores)], "cuda": gpus.visible()}

    def submit(self, job: Job) -> None:
        self._runs.append(_Run(job, list(job.turns)))

    def poll(self) -> dict[str, JobState]:
        for run in self._runs:
            if run.state == "queued":
                self._admit(run)
            if run.state == "running":
                self._advance(run)
        return {run.job.name: run.state for run in self._runs}

    def cancel(self) -> None:
        for run in self._runs:
            _end(run.parents)
            run.state = "ended"

    def _admit(self, run: _Run) -> None:
        taken = {slot for other in self._runs if other.state == "running" for slot in other.slots}
        slots = self._slots[run.job.device]
        free = [slot for slot in slots if slot not in taken]
        needed = min(run.job.nodes * run.job.procs_per_node, len(slots))
        if len(free) >= needed:
            run.state, run.slots = "running", free[:needed]

    def _advance(self, run: _Run) -> None:
        codes = [parent.poll() for parent in run.parents]
        if any(codes):
            _end(run.parents)
        elif None in codes:
            return
        if run.turns:
            _start(run, run.turns.pop(0))
        else:
            run.state = "ended"


def _start(run: _Run, turn: Start) -> None:
    job, run.parents = run.job, []
    with socket.create_server((_LOOPBACK, 0)) as listener:
        for node in range(job.nodes):
            command = [str(turn.python), "-s", "-m", PACKAGE, "turn", str(turn.turn_file), f"--node={node}"]
            command += [f"--host={_LOOPBACK}", f"--port={listener.getsockname()[1]}", f"--parent={os.getpid()}"]
            inherited = [listener.fileno()] if node == 0 else []
            with (job.root / turn.turn_file.with_suffix(f".node-{node}.log")).open("ab") as log:
                parent = subprocess.Popen(
                    [*command, *(f"--listener-fd={descriptor}" for descriptor in inherited)],
                    cwd=job.root,
                    env=_variables(run, turn, node),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=inherited,
                    start_new_session=True,  # Ctrl-C is for the controller to handle
                )
            run.parents.append(parent)


def _variables(run: _Run, turn: Start, node: int) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    variables |= {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE, "PYTHONNOUSERSITE": "1"}
    variables["PATH"] = os.pathsep.join([str(turn.python.parent), variables.get("PATH", os.defpath)])
    variables |= turn.variables
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(run.job.worker), variables.get("PYTHONPATH")]))
    if run.job.device == "cuda":
        procs = run.job.procs_per_node
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(run.slots[node * procs : (node + 1) * procs])
    return variables


def _end(parents: list[subprocess.Popen[bytes]]) -> None:
    """Ranks are set to die with their parent."""
    for parent in parents:
        parent.kill()
        parent.wait()
