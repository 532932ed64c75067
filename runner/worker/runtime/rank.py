"""The life of one rank, from a fresh process to its exit."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import json
import os
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ...protocol import exit_codes
from ...protocol.files import write_atomically
from ...protocol.layout import phase_folder, records_file, scratch_folder
from ...protocol.messages import SHARED_GPUS, JobStep, Task
from ...protocol.records import Recorder
from ...protocol.version import FORMAT
from .. import devices, network
from ..context import Context
from ..errors import CommandError, UnsupportedError, UnusableError
from . import child_reaper, version_check

DUMP_STACK = signal.SIGUSR1
START_OTHERS = ("command", "ops")  # the kinds of task that run other programs

_TASKS = {
    "survey": "tasks.stack_check",
    "doctor": "tasks.doctor",
    "ops": "tasks.ops",
    "weights": "inputs.weights",
    "batches": "inputs.batches",
    "training": "tasks.training",
    "command": "tasks.command",
}
_LONGEST_MESSAGE, _LONGEST_TRACEBACK = 10_000, 100_000
_WORKER_SOURCE = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class RankInfo:
    task: int
    phase: int
    node: int
    host: str
    port: int
    store_fd: int | None = None
    rank: int = 0
    local_rank: int = 0
    heartbeat_fd: int = -1

    def folder(self, job_step: JobStep) -> Path:
        return phase_folder(Path(job_step.tasks[self.task].folder), self.phase)


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.log"


def error_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.error"


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.stack"


def mark(task: Task, number: int) -> str:
    return f"{task.token}.{number}"


def run(job_step: JobStep, rank_info: RankInfo) -> NoReturn:
    folder = rank_info.folder(job_step)
    task, exit_code = job_step.tasks[rank_info.task], 0
    try:
        stacks = stack_file(folder, rank_info.rank).open("w")
        faulthandler.enable(stacks)
        faulthandler.register(DUMP_STACK, stacks)
        _guard = task.kind in START_OTHERS and child_reaper.guard(mark(task, rank_info.rank), rank_info.port)
        _work(job_step, rank_info, folder)
    except BaseException as error:
        exit_code = exit_codes.NO_FOLDER
        with contextlib.suppress(OSError):
            write_atomically(error_file(folder, rank_info.rank), json.dumps(_describe(error)))
            exit_code = 1
            traceback.print_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)  # finalisers of process groups can wait for ever on a peer that is gone


def _work(job_step: JobStep, rank_info: RankInfo, folder: Path) -> None:
    task, began = job_step.tasks[rank_info.task], time.perf_counter()
    ranks_per_node = task.ranks_per_node[rank_info.phase - 1]
    world_size = job_step.nodes * ranks_per_node
    recorder = Recorder(records_file(folder, rank_info.rank), rank_info.heartbeat_fd)
    recorder.write(
        "start",
        format=FORMAT,
        token=task.token,
        rank=rank_info.rank,
        host=socket.gethostname(),
        isolation=job_step.isolation,
    )
    version_check.check(job_step.versions)
    # Ops are built with the stack's own ninja.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    os.environ.update(_torchrun_environment(rank_info, world_size, ranks_per_node))
    if job_step.device == "cuda":
        network.listen_to_nccl(folder / f"rank-{rank_info.rank}.nccl.log")
    if os.environ.get(SHARED_GPUS):
        devices.share_a_gpu(rank_info.rank, rank_info.local_rank)
    if task.kind != "command":  # whose own processes take the device
        devices.claim(job_step.device)
    store = None
    if task.kind in ("training", "doctor") or (task.spec.get("per"), rank_info.phase) == ("rank", 2):
        store = _serve_store(rank_info)
    elif rank_info.store_fd is not None:  # so that a command's own launcher can have the port
        os.close(rank_info.store_fd)

    scratch = scratch_folder(Path(task.folder)).absolute()
    context = Context(
        rank_info.rank, rank_info.local_rank, world_size, job_step.device, rank_info.phase, scratch, recorder, began
    )
    import_module(f"..{_TASKS[task.kind]}", __package__).run(context, task.spec)
    recorder.end()

    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        with contextlib.suppress(RuntimeError):  # a peer that leaves the barrier first may already be gone
            distributed.barrier()
    del store


def _torchrun_environment(rank_info: RankInfo, world_size: int, ranks_per_node: int) -> dict[str, str]:
    values = {
        "RANK": rank_info.rank,
        "LOCAL_RANK": rank_info.local_rank,
        "GROUP_RANK": rank_info.node,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": ranks_per_node,
        "LOCAL_SIZE": ranks_per_node,  # from DeepSpeed's own launcher; without it, old versions need numactl
        "MASTER_ADDR": rank_info.host,
        "MASTER_PORT": rank_info.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # every rank is a client of the store below
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    return {name: str(value) for name, value in values.items()}


def _serve_store(rank_info: RankInfo) -> Any:
    """Left to itself, torch would listen on every interface."""
    if rank_info.store_fd is None:
        return None
    from torch.distributed import TCPStore

    return TCPStore(
        rank_info.host, rank_info.port, is_master=True, wait_for_workers=False, master_listen_fd=rank_info.store_fd
    )


def _describe(error: BaseException) -> dict[str, Any]:
    if isinstance(error, CommandError):
        status = "lost" if error.from_outside else "crash"
        return {"status": status, "message": str(error), "traceback": error.output, "failed_at": time.time()}
    if isinstance(error, (UnsupportedError, UnusableError)):
        status, message = "unsupported" if isinstance(error, UnsupportedError) else "unusable", str(error)
    else:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename).resolve()
        status = "worker_fault" if raised_in.is_relative_to(_WORKER_SOURCE) else "crash"
        message = f"{type(error).__name__}: {error}"
    if outside := _outside_cause(error):
        status, message = "lost", outside
    told = {"message": message[:_LONGEST_MESSAGE], "traceback": traceback.format_exc()[:_LONGEST_TRACEBACK]}
    return {"status": status, **told, "failed_at": time.time()}


def _outside_cause(error: BaseException | None) -> str | None:
    """Libraries wrap these in errors of their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return "the process was interrupted by a signal"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"OSError: {error}"
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
