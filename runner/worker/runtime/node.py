"""The parent process on one node. It imports the libraries once, then runs a job step's tasks in order.

Node 0 leads: it claims each task, tells the other nodes when to start and stop its ranks, and writes its result.
"""

from __future__ import annotations

import faulthandler
import functools
import gc
import shutil
import socket
import sys
import time
import traceback
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from ...protocol.input_facts import is_whole
from ...protocol.interleaving import LOADED_FILE
from ...protocol.layout import RESULT_FILE, STARTED_FILE, scratch_folder, started_file
from ...protocol.messages import JobStep, Result, Task
from .. import devices
from . import import_progress, peers
from .peers import Rendezvous
from .rank import RankInfo
from .rank_group import LocalRankGroup
from .root_cause import RankExit, result_of

_POLL_S = 0.05
_POLL_WHILE_EXITING_S = 0.002  # a rank closes its heartbeat pipe a moment before it can be reaped
_SLOW_IMPORTS_S = 120
_READY_SUFFIX = ".warm"  # of the file that says a job step has done its imports
_DISK_FULL_BELOW = 1 << 20  # bytes free


def run(step_file: Path, rendezvous: Rendezvous) -> None:
    """Runs the job step of that file on this node, in step with the other nodes."""
    job_step = JobStep.read(step_file)
    devices.set_environment(job_step.device)
    connections = peers.connect(rendezvous, job_step.nodes)
    if rendezvous.node == 0:
        started_file(step_file).touch()
        if all(Path(task.folder, STARTED_FILE).exists() for task in job_step.tasks):  # before the job was requeued
            peers.send(connections, over=True)
            if job_step.together:
                sys.exit("The other job steps would wait for this one for ever.")
            return
    if job_step.isolation == "fork" and not _prepare_to_fork(job_step):
        job_step = replace(job_step, isolation="spawn")
    if rendezvous.node == 0:
        _Leader(step_file, job_step, rendezvous, connections).run()
    else:
        _follow(step_file, job_step, rendezvous, leader=connections[0])


def _prepare_to_fork(job_step: JobStep) -> bool:
    """Imports the libraries, and says whether ranks can now be forked from this process."""
    # An import that hangs ends this job step. Each task's last try is spawned, where it shows as that task's hang.
    limit_s = job_step.tasks[0].start_limit_s + _SLOW_IMPORTS_S
    start_the_clock = functools.partial(faulthandler.dump_traceback_later, limit_s, exit=True)
    start_the_clock()
    gc.disable()  # imports make little garbage, and much to search through
    try:
        from .preload import import_libraries

        with import_progress.reported_to(start_the_clock):
            import_libraries(job_step)
    except Exception:
        # Each spawned rank will meet the same error, where it is recorded as that task's crash.
        traceback.print_exc()
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()
        gc.enable()
    if not devices.can_fork(job_step.device):
        print("The stack's imports may have initialised CUDA, so its ranks are spawned.", flush=True)
        return False
    gc.freeze()  # DeepSpeed collects garbage often, and would walk all that was imported each time
    return True


class _Leader:
    def __init__(self, step_file: Path, job_step: JobStep, rendezvous: Rendezvous, followers: list[Connection]) -> None:
        self._step_file = step_file
        self._job_step = job_step
        self._rendezvous = rendezvous
        self._followers = followers

    def run(self) -> None:
        if self._job_step.together:
            self._step_file.with_suffix(_READY_SUFFIX).touch()
            for other in self._job_step.together:
                _wait_for_any(Path(other).with_suffix(_READY_SUFFIX))
        inputs_deadline = time.monotonic() + self._job_step.late_s
        for index, task in enumerate(self._job_step.tasks):
            while time.monotonic() < inputs_deadline and _missing_inputs(task):
                time.sleep(1)
            if task.interleaving and task.after in task.interleaving["folders"]:
                _wait_for_any(Path(task.after, LOADED_FILE), Path(task.after, RESULT_FILE))
            elif task.after:
                _wait_for_any(Path(task.after, RESULT_FILE))
            if _claim(task):
                self._run_task(index, task)
            elif self._job_step.together:
                sys.exit("The other job steps would wait for that task for ever.")
        peers.send(self._followers, over=True)

    def _run_task(self, index: int, task: Task) -> None:
        began = time.monotonic()
        folder = Path(task.folder)
        scratch_folder(folder).mkdir()
        for phase in range(1, len(task.ranks_per_node) + 1):
            result = result_of(task.token, self._run_phase(index, phase))
            if result.status != "ok":
                break
        if cause := _hidden_outside_cause(task, result):
            result = replace(result, status="lost", summary=cause)
        shutil.rmtree(scratch_folder(folder), ignore_errors=True)
        seconds = time.monotonic() - began
        replace(result, seconds=round(seconds, 3)).write(folder)
        print(f"{folder}: {result.status} in {seconds:.1f} s", flush=True)

    def _run_phase(self, index: int, phase: int) -> list[RankExit]:
        """Starts the ranks on every node and waits for them all. One rank's failure stops the others."""
        local_ranks: LocalRankGroup | None = self._start_ranks(index, phase)
        running_nodes = list(self._followers)
        exits: list[RankExit] = []
        stop_reason = None
        while running_nodes or local_ranks:
            heartbeats = local_ranks.heartbeats() if local_ranks else []
            timeout = _POLL_WHILE_EXITING_S if local_ranks and not heartbeats else _POLL_S
            readable = wait([*running_nodes, *heartbeats], timeout)

            new_exits: list[RankExit] = []
            if local_ranks and (local_exits := local_ranks.poll(stop_reason)) is not None:
                new_exits += local_exits
                local_ranks = None
            for node in [node for node in running_nodes if node in readable]:
                running_nodes.remove(node)
                new_exits += [RankExit(**fields) for fields in peers.receive(node)["exits"]]
            exits += new_exits

            if stop_reason is None and not all(rank.succeeded for rank in new_exits):
                stop_reason = "hang" if any(rank.stopped_for == "hang" for rank in new_exits) else "peer"
                peers.send(running_nodes, stop=stop_reason)
        return exits

    def _start_ranks(self, index: int, phase: int) -> LocalRankGroup:
        # The system picks the port, and rank 0 inherits the bound socket, so no other job can take it in between.
        with socket.create_server((self._rendezvous.listen, 0)) as store:
            port = store.getsockname()[1]
            peers.send(self._followers, start=[index, phase, port])
            shared = RankInfo(index, phase, node=0, host=self._rendezvous.host, port=port, store_fd=store.fileno())
            return LocalRankGroup(self._step_file, self._job_step, shared)


def _follow(step_file: Path, job_step: JobStep, rendezvous: Rendezvous, leader: Connection) -> None:
    while True:
        message = peers.receive(leader)
        if "over" in message:
            return
        if "start" not in message:
            continue  # a stop message that crossed with our last report
        index, phase, port = message["start"]
        shared = RankInfo(index, phase, node=rendezvous.node, host=rendezvous.host, port=port)
        local_ranks = LocalRankGroup(step_file, job_step, shared)
        stop_reason = None
        while (exits := local_ranks.poll(stop_reason)) is None:
            if leader in wait([leader, *local_ranks.heartbeats()], _POLL_S):
                stop_reason = peers.receive(leader)["stop"]
        peers.send([leader], exits=[asdict(rank) for rank in exits])


def _wait_for_any(*files: Path) -> None:
    """It needs no time limit, since a job step that dies ends its whole job."""
    while not any(file.exists() for file in files):
        time.sleep(_POLL_S)


def _missing_inputs(task: Task) -> list[str]:
    return [folder for folder in task.needs if not is_whole(Path(folder))]


def _claim(task: Task) -> bool:
    """Whether the task may start. One that was started and cut off is left for the controller to try again."""
    if missing := _missing_inputs(task):
        print(f"{task.folder}: not begun, since {missing[0]} is missing or damaged", flush=True)
        return False
    try:
        Path(task.folder, STARTED_FILE).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _hidden_outside_cause(task: Task, result: Result) -> str | None:
    """A full disk or a damaged input, which can cause a failure whose error does not say so."""
    if result.status == "ok" and not task.runs_user_code:  # a command can lose a part of its log and still succeed
        return None
    disk = shutil.disk_usage(task.folder)
    if disk.total and disk.free < _DISK_FULL_BELOW:
        return "the disk is full"
    if missing := _missing_inputs(task):
        return f"{missing[0]} was damaged"
    return None
