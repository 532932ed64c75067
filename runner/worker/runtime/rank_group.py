"""The ranks of one task on one node: start them, notice a crash or a hang, and leave none behind."""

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
from ...protocol.records import HEARTBEAT_SLOW, HEARTBEAT_STEP
from . import child_reaper, log_truncation, oom_killer, rank
from .root_cause import RankExit

_SLOWER_THAN_EVER = 10  # a step may take this many times the longest silence between steps so far
_STACK_DUMP_S = 0.5
_TAIL_BYTES = 8000
_PAUSE_S = 3.0  # we look many times a second, so a longer gap means that the whole job was suspended
_INSPECTION_S = 0.5


@dataclass
class _Child:
    rank: int
    pid: int
    heartbeat: int | None
    mark: str | None  # of what it starts
    exit_code: int | None = None
    stopped_for: str | None = None
    halted: bool = False

    def is_halted(self) -> bool:
        """By a signal such as SIGSTOP."""
        return any(map(process_table.is_stopped, [self.pid, *(child_reaper.of(self.mark) if self.mark else ())]))


class LocalRankGroup:
    def __init__(self, step_file: Path, job_step: JobStep, first: rank.RankInfo) -> None:
        """`first` is the seat of this node's first rank, but for its numbers and its pulse."""
        self._task = job_step.tasks[first.task]
        self._folder = first.folder(job_step)
        self._folder.mkdir(exist_ok=True)
        self._port = first.port
        self._heard = self._looked = self._inspected = time.monotonic()
        self._seen_halted = 0  # inspections in a row
        self._paused_s = 0.0
        self._kills = oom_killer.kills()
        self._stepping = False
        self._longest_silence = 0.0
        self._children: list[_Child] = []
        count = self._task.ranks_per_node[first.phase - 1]
        for local_rank in range(count):
            heartbeat, heartbeat_fd = os.pipe()
            number = first.node * count + local_rank
            store_fd = first.store_fd if number == 0 else None
            rank_info = replace(first, rank=number, local_rank=local_rank, heartbeat_fd=heartbeat_fd, store_fd=store_fd)
            mark = rank.mark(self._task, number) if self._task.kind in rank.START_OTHERS else None
            self._children.append(_Child(number, _start(step_file, job_step, rank_info), heartbeat, mark))
            os.close(heartbeat_fd)

    def heartbeats(self) -> list[int]:
        """Descriptors that become readable when a rank has news."""
        return [child.heartbeat for child in self._children if child.heartbeat is not None]

    def advance(self, stop: str | None) -> list[RankExit] | None:
        """How every rank ended, or None while they run. `stop` is another node's reason to end them now."""
        self._discount_a_pause()
        self._listen()
        self._reap()
        self._inspect()
        if stop is None and (self._seen_halted > 1 or any(child.exit_code for child in self._children)):
            stop = "peer"
        if stop is None and time.monotonic() - self._heard > self._limit():
            stop = "hang"
        if stop is None and self._running():
            return None
        silent_s = time.monotonic() - self._heard
        self._end(stop)
        return [self._report(child, silent_s) for child in self._children]

    def _discount_a_pause(self) -> None:
        gap, self._looked = time.monotonic() - self._looked, time.monotonic()
        if gap > _PAUSE_S:
            self._heard += gap
            self._paused_s += gap

    def _inspect(self) -> None:
        if time.monotonic() - self._inspected < _INSPECTION_S:
            return
        self._inspected = time.monotonic()
        overdue = self._inspected - self._heard > self._task.step_limit_s
        self._seen_halted = self._seen_halted + 1 if overdue and any(map(_Child.is_halted, self._running())) else 0
        self._cut_logs_back()

    def _cut_logs_back(self) -> None:
        if self._task.kind != "command":  # whose metrics may be in what it prints
            for child in self._children:
                log_truncation.truncate(rank.log_file(self._folder, child.rank))

    def _running(self) -> list[_Child]:
        return [child for child in self._children if child.exit_code is None]

    def _limit(self) -> float:
        if self._stepping:
            return max(self._task.step_limit_s, _SLOWER_THAN_EVER * self._longest_silence)
        return self._task.start_limit_s

    def _listen(self) -> None:
        for child in self._children:
            if child.heartbeat is None:
                continue
            os.set_blocking(child.heartbeat, False)
            try:
                news = os.read(child.heartbeat, 1 << 16)
            except BlockingIOError:
                continue
            if not news:
                os.close(child.heartbeat)
                child.heartbeat = None
                continue
            now = time.monotonic()
            last_step, last_slow = news.rfind(HEARTBEAT_STEP), news.rfind(HEARTBEAT_SLOW)
            if self._stepping or last_step >= 0:
                self._longest_silence = max(self._longest_silence, now - self._heard)
            if last_step != last_slow:
                self._stepping = last_step > last_slow
            self._heard = now

    def _reap(self) -> None:
        for child in self._running():
            if os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _finish(child)

    def _end(self, reason: str | None) -> None:
        dying = [child for child in self._running() if process_table.is_dying(child.pid)]
        for child in self._running():
            child.halted = child.is_halted()
        if reason == "hang":
            for child in self._running():
                os.kill(child.pid, rank.DUMP_STACK)
            time.sleep(_STACK_DUMP_S)
        for child in self._children:
            if child.exit_code is None:
                _finish(child)
                if child not in dying and (reason == "hang" or child.exit_code == -signal.SIGKILL):
                    child.stopped_for = reason
            if child.heartbeat is not None:
                os.close(child.heartbeat)
                child.heartbeat = None
        self._cut_logs_back()
        child_reaper.free_shared_memory(self._port)

    def _report(self, child: _Child, silent_s: float) -> RankExit:
        assert child.exit_code is not None
        redaction.redact(rank.log_file(self._folder, child.rank), os.environ)
        redaction.redact(rank.error_file(self._folder, child.rank), os.environ)
        error = _take(rank.error_file(self._folder, child.rank))
        stack = _take(rank.stack_file(self._folder, child.rank))
        starved = child.exit_code != 0 and oom_killer.kills() > self._kills  # itself, or a compiler that it started
        how = (child.exit_code, child.stopped_for, silent_s, stack)
        raised = json.loads(error) if error else {}
        if child.exit_code == -signal.SIGABRT:  # NCCL's watchdog gives its reason only in the log
            raised["last_words"] = read_tail(rank.log_file(self._folder, child.rank), _TAIL_BYTES)
        return RankExit(child.rank, *how, out_of_memory=starved, halted=child.halted, paused_s=self._paused_s, **raised)


def _finish(child: _Child) -> None:
    """Ends a rank with whatever it started, such as a compiler. Until it is reaped, its id is no one else's."""
    os.kill(child.pid, signal.SIGKILL)  # it may not lead its own group yet
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.exit_code = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    if child.mark:
        child_reaper.end(child.mark)


def _take(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""
    finally:
        path.unlink(missing_ok=True)


def _start(step_file: Path, job_step: JobStep, rank_info: rank.RankInfo) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    parent = os.getpid()
    pid = os.fork()
    if pid:
        return pid
    try:
        os.setsid()
        parent_death.die_with_parent(parent)
        log = rank.log_file(rank_info.folder(job_step), rank_info.rank)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if job_step.isolation == "fork":
            rank.run(job_step, rank_info)
        for descriptor in (rank_info.heartbeat_fd, rank_info.store_fd):
            if descriptor is not None:
                os.set_inheritable(descriptor, True)
        os.execv(
            sys.executable, [sys.executable, "-m", WORKER_MODULE, "rank", str(step_file), json.dumps(asdict(rank_info))]
        )
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            os._exit(exit_codes.NO_FOLDER)
    finally:
        os._exit(exit_codes.NEVER_STARTED)  # a child must never return into its parent's loop
