"""One node's parent: warm up once, then take the turn's tasks in order, in step with the other nodes."""

from __future__ import annotations

import faulthandler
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
from ...protocol.layout import RESULT_FILE, STARTED_FILE, scratch_folder, started_file
from ...protocol.messages import JobStep, Result, Task
from .. import devices
from . import peers
from .rank import RankInfo
from .rank_group import LocalRankGroup
from .root_cause import RankExit, result_of

_POLL_S = 0.05
_EXITING_S = 0.002  # a rank closes its pipe a moment before it can be reaped
_SLOW_IMPORTS_S = 120
_WARM = ".warm"
_FULL_BELOW = 1 << 20  # bytes free


def run(step_file: Path, at: peers.Rendezvous) -> None:
    job_step = JobStep.read(step_file)
    devices.set_environment(job_step.device)
    lines = peers.connect(at, job_step.nodes)
    if at.node == 0:
        started_file(step_file).touch()
        if all(Path(task.folder, STARTED_FILE).exists() for task in job_step.tasks):  # before the job was requeued
            peers.send(lines, over=True)
            return
    if job_step.isolation == "fork" and not _warm_up(job_step):
        job_step = replace(job_step, isolation="spawn")
    if job_step.isolation == "fork" and not devices.can_fork(job_step.device):
        print("The stack's imports may have initialised CUDA, so its ranks are spawned.", flush=True)
        job_step = replace(job_step, isolation="spawn")
    if at.node != 0:
        _follow(step_file, job_step, at, lines[0])
        return
    if job_step.together:
        step_file.with_suffix(_WARM).touch()
        _await(*(Path(other).with_suffix(_WARM) for other in job_step.together))
    patience_ends = time.monotonic() + job_step.late_s
    for index, task in enumerate(job_step.tasks):
        while time.monotonic() < patience_ends and _lacking(task):
            time.sleep(1)
        if task.after:
            _await(Path(task.after, RESULT_FILE))
        began, folder = time.monotonic(), Path(task.folder)
        if not _claim(task):
            if job_step.together:
                sys.exit("The other turns would wait for that task for ever.")
            continue
        scratch_folder(folder).mkdir()
        for phase in range(1, len(task.ranks_per_node) + 1):
            result = result_of(task.token, _lead(step_file, job_step, index, phase, at, lines))
            if result.status != "ok":
                break
        if doubt := _doubt(task, result):
            result = replace(result, status="lost", summary=doubt)
        shutil.rmtree(scratch_folder(folder), ignore_errors=True)
        replace(result, seconds=round(time.monotonic() - began, 3)).write(folder)
        print(f"{folder}: {result.status} in {time.monotonic() - began:.1f} s", flush=True)
    peers.send(lines, over=True)


def _await(*files: Path) -> None:
    """A turn that dies ends its whole job, so this needs no limit."""
    while not all(map(Path.exists, files)):
        time.sleep(_POLL_S)


def _lacking(task: Task) -> list[str]:
    return [name for name in task.needs if not is_whole(Path(name))]


def _doubt(task: Task, result: Result) -> str | None:
    """What may have caused a failure without saying so. A command can also lose a part of its log and go on."""
    if result.status == "ok" and task.kind != "command":
        return None
    disk = shutil.disk_usage(task.folder)
    if disk.total and disk.free < _FULL_BELOW:
        return "the disk is full"
    return next((f"{name} was damaged" for name in _lacking(task)), None)


def _claim(task: Task) -> bool:
    """A task that was begun and cut off is left for the controller, which gives it a new attempt."""
    if lacking := _lacking(task):
        print(f"{task.folder}: not begun, since {lacking[0]} is missing or damaged", flush=True)
        return False
    try:
        Path(task.folder, STARTED_FILE).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _warm_up(job_step: JobStep) -> bool:
    # An import that hangs ends this turn. The tasks' last try is spawned, where it shows as their own hang.
    faulthandler.dump_traceback_later(job_step.tasks[0].start_limit_s + _SLOW_IMPORTS_S, exit=True)
    gc.disable()  # imports make little garbage, and much to search through
    try:
        from .preload import import_libraries

        import_libraries(job_step)
    except Exception:
        # Each spawned rank will meet the same error, where it is recorded as that task's crash.
        traceback.print_exc()
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()
        gc.enable()
    gc.freeze()  # DeepSpeed collects garbage often, and would walk all that was imported each time
    return True


def _lead(
    step_file: Path, job_step: JobStep, index: int, phase: int, at: peers.Rendezvous, followers: list[Connection]
) -> list[RankExit]:
    # The system picks the port, and rank 0 inherits the bound socket, so no other job can take it in between.
    with socket.create_server((at.listen, 0)) as store:
        port = store.getsockname()[1]
        peers.send(followers, start=[index, phase, port])
        rank_group = LocalRankGroup(step_file, job_step, RankInfo(index, phase, 0, at.host, port, store.fileno()))

    ends: list[RankExit] = []
    awaited, running, stop = list(followers), True, None
    while awaited or running:
        reported: list[RankExit] = []
        ready = wait(
            [*awaited, *rank_group.heartbeats()], _EXITING_S if running and not rank_group.heartbeats() else _POLL_S
        )
        if running and (own := rank_group.advance(stop)) is not None:
            running, reported = False, own
        for line in [line for line in awaited if line in ready]:
            awaited.remove(line)
            reported += [RankExit(**end) for end in peers.receive(line)["ends"]]
        ends += reported
        if stop is None and not all(end.succeeded for end in reported):
            stop = "hang" if any(end.stopped_for == "hang" for end in reported) else "peer"
            peers.send(awaited, stop=stop)
    return ends


def _follow(step_file: Path, job_step: JobStep, at: peers.Rendezvous, leader: Connection) -> None:
    while "over" not in (message := peers.receive(leader)):
        if "start" not in message:
            continue  # an order to stop that crossed with our last report
        index, phase, port = message["start"]
        rank_group = LocalRankGroup(step_file, job_step, RankInfo(index, phase, at.node, at.host, port))
        stop = None
        while (ends := rank_group.advance(stop)) is None:
            if leader in wait([leader, *rank_group.heartbeats()], _POLL_S):
                stop = peers.receive(leader)["stop"]
        peers.send([leader], ends=[asdict(end) for end in ends])
