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
from ...protocol.interleaving import Interleaving
from ...protocol.layout import phase_folder, records_file, scratch_folder
from ...protocol.messages import JobStep, Status, Task, TaskKind
from ...protocol.records import Recorder
from ...protocol.task_specs import COMMAND_PHASES
from ...protocol.version import FORMAT
from .. import devices, network
from ..context import Context
from ..errors import CommandError, LibraryError, UnsupportedError, UnusableError
from . import child_reaper, import_progress, version_check

DUMP_STACK = signal.SIGUSR1
KINDS_THAT_START_PROGRAMS = ("command", "ops")

# Each has `run(context, spec)`.
_TASK_MODULES: dict[TaskKind, str] = {
    "survey": "..tasks.stack_check",
    "doctor": "..tasks.doctor",
    "ops": "..tasks.ops",
    "weights": "..tasks.weights",
    "batches": "..tasks.batches",
    "training": "..tasks.training",
    "command": "..tasks.command",
}
_MAX_MESSAGE_LENGTH = 10_000
_MAX_TRACEBACK_LENGTH = 100_000
_OUR_SOURCE = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class RankInfo:
    """What a parent tells a rank that it starts."""

    task: int  # the index among the job step's tasks
    phase: int  # from 1
    node: int
    host: str  # with `port`, where the ranks meet
    port: int
    store_fd: int | None = None  # rank 0's socket, which is bound to that port
    rank: int = 0
    local_rank: int = 0
    heartbeat_fd: int = -1

    def folder(self, job_step: JobStep) -> Path:
        """Where this phase's records and logs go."""
        return phase_folder(Path(job_step.tasks[self.task].folder), self.phase)


def log_file(folder: Path, rank: int) -> Path:
    """All that the rank prints."""
    return folder / f"rank-{rank}.log"


def error_file(folder: Path, rank: int) -> Path:
    """The exception that ended the rank, as JSON. Its parent moves it into the result."""
    return folder / f"rank-{rank}.error"


def stack_file(folder: Path, rank: int) -> Path:
    """The rank's Python stack, at a fatal signal or at `DUMP_STACK`. Its parent moves it into the result."""
    return folder / f"rank-{rank}.stack"


def child_mark(task: Task, rank: int) -> str:
    """The value by which `child_reaper` knows the programs that this rank starts."""
    return f"{task.token}.{rank}"


def run(job_step: JobStep, info: RankInfo) -> NoReturn:
    """Runs this rank's part of one phase of a task, and exits."""
    folder = info.folder(job_step)
    task = job_step.tasks[info.task]
    exit_code = 0
    try:
        stacks = stack_file(folder, info.rank).open("w")
        faulthandler.enable(stacks)
        faulthandler.register(DUMP_STACK, stacks)
        if task.kind in KINDS_THAT_START_PROGRAMS:
            _reaper = child_reaper.start(child_mark(task, info.rank), info.port)  # it acts once this is dropped
        _run_task(job_step, task, info)
    except BaseException as error:
        exit_code = exit_codes.NO_FOLDER
        with contextlib.suppress(OSError):
            write_atomically(error_file(folder, info.rank), json.dumps(_describe(error)))
            exit_code = 1
            traceback.print_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)  # finalisers of process groups can wait for ever on a peer that is gone


def _run_task(job_step: JobStep, task: Task, info: RankInfo) -> None:
    began = time.perf_counter()
    folder = info.folder(job_step)
    ranks_per_node = task.ranks_per_node[info.phase - 1]
    world_size = job_step.nodes * ranks_per_node

    recorder = Recorder(records_file(folder, info.rank), info.heartbeat_fd)
    host = socket.gethostname()
    recorder.write("start", format=FORMAT, token=task.token, rank=info.rank, host=host, isolation=job_step.isolation)
    version_check.check(job_step.versions)

    # Ops are built with the stack's own ninja.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    os.environ.update(_torchrun_environment(info, world_size, ranks_per_node))
    placement = job_step.placement
    if placement.on_gpus:
        process = ".%p" if task.runs_user_code else ""  # a launcher starts several, and NCCL fills in each one's id
        network.capture_nccl_log(folder / f"rank-{info.rank}{process}.nccl.log")
        gpus_of_node = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        os.environ.update(placement.rank_variables(gpus_of_node, info.rank, info.local_rank))
    scratch = scratch_folder(Path(task.folder)).absolute()
    interleaving = Interleaving(**task.interleaving) if task.interleaving else None
    context = Context(
        info.rank, info.local_rank, world_size, placement, info.phase, scratch, recorder, began, interleaving
    )

    with import_progress.reported_to(recorder.alive):
        if not task.runs_user_code:  # whose own processes take the device
            devices.select_device(job_step.device)
        store = _serve_store(task, info)
        import_module(_TASK_MODULES[task.kind], __package__).run(context, task.spec)
    recorder.end()

    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        with contextlib.suppress(RuntimeError):  # a peer that leaves the barrier first may already be gone
            distributed.barrier()
    del store  # only now, since the other ranks need it until the barrier


def _torchrun_environment(info: RankInfo, world_size: int, ranks_per_node: int) -> dict[str, str]:
    values = {
        "RANK": info.rank,
        "LOCAL_RANK": info.local_rank,
        "GROUP_RANK": info.node,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": ranks_per_node,
        "LOCAL_SIZE": ranks_per_node,  # from DeepSpeed's own launcher; without it, old versions need numactl
        "CROSS_RANK": info.node,  # from the same, as is the next. Its checkpoint writers need them
        "CROSS_SIZE": world_size // ranks_per_node,
        "MASTER_ADDR": info.host,
        "MASTER_PORT": info.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # every rank is a client of the store that `_serve_store` starts
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    return {name: str(value) for name, value in values.items()}


def _serve_store(task: Task, info: RankInfo) -> Any:
    """On rank 0, starts the store at which the ranks meet. Left to itself, torch would listen on every interface."""
    if info.store_fd is None:
        return None
    runs_a_command_per_rank = task.spec.get("per") == "rank" and info.phase in COMMAND_PHASES
    if task.kind not in ("training", "doctor") and not runs_a_command_per_rank:
        os.close(info.store_fd)  # so that a command's own launcher can have the port
        return None
    from torch.distributed import TCPStore

    return TCPStore(info.host, info.port, is_master=True, wait_for_workers=False, master_listen_fd=info.store_fd)


def _describe(error: BaseException) -> dict[str, Any]:
    """The fields of `RankExit` that say why the rank raised."""
    if isinstance(error, CommandError):
        status = "lost" if error.from_outside else "crash"
        return {"status": status, "message": str(error), "traceback": error.output, "failed_at": time.time()}
    status, message = _classify(error)
    return {
        "status": status,
        "message": message[:_MAX_MESSAGE_LENGTH],
        "traceback": traceback.format_exc()[:_MAX_TRACEBACK_LENGTH],
        "failed_at": time.time(),
    }


def _classify(error: BaseException) -> tuple[Status, str]:
    if cause := _outside_cause(error):
        return "lost", cause
    if isinstance(error, UnsupportedError):
        return "unsupported", str(error)
    if isinstance(error, UnusableError):
        return "unusable", str(error)
    if isinstance(error, LibraryError):
        return "crash", str(error)
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(last_frame.filename).resolve().is_relative_to(_OUR_SOURCE)
    status: Status = "worker_fault" if is_ours else "crash"
    return status, f"{type(error).__name__}: {error}"


def _outside_cause(error: BaseException | None) -> str | None:
    """An interrupt or a full disk anywhere in the chain of causes, since libraries wrap them in errors of their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return "the process was interrupted by a signal"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"OSError: {error}"
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
