"""The ranks of one task on one node: starts them, notices a crash or a hang, and leaves none behind."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import signal
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ...protocol import exit_codes, parent_death, process_table, redaction
from ...protocol.files import read_tail
from ...protocol.messages import WORKER_MODULE, JobStep
from . import child_reaper, log_truncation, oom_killer, rank
from .hang_detector import HangDetector
from .rank import RankInfo
from .root_cause import RankExit

_STACK_DUMP_S = 0.5
_LOG_TAIL_BYTES = 8000
_INSPECTION_INTERVAL_S = 0.5


@dataclass
class _RankProcess:
    rank: int
    pid: int
    heartbeat_fd: int | None  # None once it is closed
    child_mark: str | None  # by which the programs that it starts are found
    exit_code: int | None = None
    stopped_for: str | None = None
    halted: bool = False

    def is_halted(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped it, or a program that it started."""
        children = child_reaper.marked_with(self.child_mark) if self.child_mark else []
        return any(process_table.is_stopped(pid) for pid in (self.pid, *children))

    def kill_and_reap(self) -> None:
        """Also kills whatever it started, such as a compiler. Until it is reaped, no other process can have its id."""
        os.kill(self.pid, signal.SIGKILL)  # it may not lead its own group yet
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self.child_mark:
            child_reaper.kill_all(self.child_mark)

    def close_heartbeat(self) -> None:
        if self.heartbeat_fd is not None:
            os.close(self.heartbeat_fd)
            self.heartbeat_fd = None


class LocalRankGroup:
    """Creating one starts the ranks. Call `poll` many times a second until it returns their exits."""

    def __init__(self, step_file: Path, job_step: JobStep, shared: RankInfo) -> None:
        """`shared` has the fields that are the same for all of this node's ranks."""
        self._task = job_step.tasks[shared.task]
        self._folder = shared.folder(job_step)
        self._folder.mkdir(exist_ok=True)
        self._port = shared.port
        self._hang_detector = HangDetector(self._task.start_limit_s, self._task.step_limit_s)
        self._last_inspection = time.monotonic()
        self._inspections_halted = 0  # in a row
        self._oom_kills_before = oom_killer.kill_count()
        self._processes: list[_RankProcess] = []

        count = self._task.ranks_per_node[shared.phase - 1]
        starts_programs = self._task.kind in rank.KINDS_THAT_START_PROGRAMS
        for local_rank in range(count):
            number = shared.node * count + local_rank
            read_fd, write_fd = os.pipe()
            store_fd = shared.store_fd if number == 0 else None
            info = replace(shared, rank=number, local_rank=local_rank, heartbeat_fd=write_fd, store_fd=store_fd)
            child_mark = rank.child_mark(self._task, number) if starts_programs else None
            self._processes.append(_RankProcess(number, _start(step_file, job_step, info), read_fd, child_mark))
            os.close(write_fd)

    def heartbeats(self) -> list[int]:
        """The descriptors that become readable when a rank makes progress or exits."""
        return [process.heartbeat_fd for process in self._processes if process.heartbeat_fd is not None]

    def poll(self, stop_reason: str | None) -> list[RankExit] | None:
        """How every rank exited, or None while they run. `stop_reason` is another node's reason to end them now."""
        self._hang_detector.tick()
        self._read_heartbeats()
        self._reap_exited()
        self._inspect()
        stop_reason = stop_reason or self._own_stop_reason()
        if stop_reason is None and self._running():
            return None
        silent_s = self._hang_detector.silent_s()
        self._stop(stop_reason)
        return [self._exit_of(process, silent_s) for process in self._processes]

    def _running(self) -> list[_RankProcess]:
        return [process for process in self._processes if process.exit_code is None]

    def _own_stop_reason(self) -> str | None:
        if self._inspections_halted > 1 or any(process.exit_code for process in self._processes):
            return "peer"
        return "hang" if self._hang_detector.has_hung() else None

    def _read_heartbeats(self) -> None:
        for process in self._processes:
            if process.heartbeat_fd is None:
                continue
            os.set_blocking(process.heartbeat_fd, False)
            try:
                heartbeats = os.read(process.heartbeat_fd, 1 << 16)
            except BlockingIOError:
                continue
            if heartbeats:
                self._hang_detector.received(heartbeats)
            else:
                process.close_heartbeat()

    def _reap_exited(self) -> None:
        for process in self._running():
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                process.kill_and_reap()

    def _inspect(self) -> None:
        """The checks that are too costly for every poll."""
        if time.monotonic() - self._last_inspection < _INSPECTION_INTERVAL_S:
            return
        self._last_inspection = time.monotonic()
        is_overdue = self._hang_detector.silent_s() > self._task.step_limit_s
        if is_overdue and any(process.is_halted() for process in self._running()):
            self._inspections_halted += 1
        else:
            self._inspections_halted = 0
        self._truncate_logs()

    def _truncate_logs(self) -> None:
        if not self._task.runs_user_code:  # whose metrics may be in what it prints
            for process in self._processes:
                log_truncation.truncate(rank.log_file(self._folder, process.rank))

    def _stop(self, reason: str | None) -> None:
        already_dying = [process for process in self._running() if process_table.is_dying(process.pid)]
        for process in self._running():
            process.halted = process.is_halted()
        if reason == "hang":
            for process in self._running():
                os.kill(process.pid, rank.DUMP_STACK)
            time.sleep(_STACK_DUMP_S)
        for process in self._processes:
            if process.exit_code is None:
                process.kill_and_reap()
                if process not in already_dying and (reason == "hang" or process.exit_code == -signal.SIGKILL):
                    process.stopped_for = reason
            process.close_heartbeat()
        self._truncate_logs()
        child_reaper.free_shared_memory(self._port)

    def _exit_of(self, process: _RankProcess, silent_s: float) -> RankExit:
        assert process.exit_code is not None
        log = rank.log_file(self._folder, process.rank)
        error_file = rank.error_file(self._folder, process.rank)
        redaction.redact(log, os.environ)
        redaction.redact(error_file, os.environ)
        error = _read_and_delete(error_file)
        aborted = process.exit_code == -signal.SIGABRT
        return RankExit(
            rank=process.rank,
            exit_code=process.exit_code,
            stopped_for=process.stopped_for,
            silent_s=silent_s,
            stack=_read_and_delete(rank.stack_file(self._folder, process.rank)),
            log_tail=read_tail(log, _LOG_TAIL_BYTES) if aborted else "",  # NCCL's watchdog gives its reason only there
            # The process that was killed may be a compiler that the rank started.
            out_of_memory=process.exit_code != 0 and oom_killer.kill_count() > self._oom_kills_before,
            suspended_s=self._hang_detector.suspended_s,
            halted=process.halted,
            **(json.loads(error) if error else {}),
        )


def _read_and_delete(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""
    finally:
        path.unlink(missing_ok=True)


def _start(step_file: Path, job_step: JobStep, info: RankInfo) -> int:
    """Forks a rank and returns its id. To spawn it, the child then starts a new interpreter."""
    sys.stdout.flush()
    sys.stderr.flush()
    parent = os.getpid()
    pid = os.fork()
    if pid:
        return pid
    try:
        os.setsid()
        parent_death.die_with_parent(parent)
        log = os.open(rank.log_file(info.folder(job_step), info.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if job_step.isolation == "fork":
            rank.run(job_step, info)
        for descriptor in (info.heartbeat_fd, info.store_fd):
            if descriptor is not None:
                os.set_inheritable(descriptor, True)
        command = [sys.executable, "-m", WORKER_MODULE, "rank", str(step_file), json.dumps(asdict(info))]
        os.execv(sys.executable, command)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            os._exit(exit_codes.NO_FOLDER)
    finally:
        os._exit(exit_codes.NEVER_STARTED)  # a child must never return into its parent's loop
