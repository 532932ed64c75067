"""Finds the first cause among the ranks' exits, since one rank's failure makes its peers fail too."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from ...protocol import exit_codes
from ...protocol.messages import LOG_ENDING, Result, Status

PEER_WENT_AWAY = re.compile(
    r"connection (closed|reset|was likely closed)|broken pipe|remote process exit|failed to recv|socket closed"
    r"|connection (refused|timed out)|ncclRemoteError|ncclSystemError|DistNetworkError|\bibv_\w+ failed",
    re.IGNORECASE,
)
_MACHINE_FAILED = re.compile(
    r"no space left on device|disk quota exceeded|stale file handle|input/output error"
    r"|transport endpoint|no route to host|network is unreachable|\[Errno 12\]|file write failed|unexpected pos \d"
    r"|uncorrectable (ECC|NVLink) error|fallen off the bus|devices?(\(s\))? (is/are|are) busy or unavailable"
    r"|(killed|terminated) signal terminated program|ninja: build stopped: interrupted",
    re.IGNORECASE,
)
_LONG_SUSPENSION_S = 60  # beyond this, the libraries' own time-outs may fire on waking
_LAST_LINES = 6
_NATIVE_FRAME = re.compile(r"\s*(frame )?#\d+\b")


@dataclass(frozen=True)
class RankExit:
    """How one rank's process ended."""

    rank: int
    exit_code: int  # negative for a signal
    stopped_for: str | None = None  # set where the parent ended it: "hang", or "peer" after another's failure
    silent_s: float = 0.0
    stack: str = ""
    log_tail: str = ""  # the end of its log, where it aborted
    out_of_memory: bool = False
    suspended_s: float = 0.0
    halted: bool = False  # it, or a program of its, was stopped by a signal
    status: Status | None = None  # this and the rest are set where the rank raised
    message: str = ""
    traceback: str = ""
    failed_at: float = 0.0

    @property
    def succeeded(self) -> bool:
        """Whether it exited with status 0."""
        return self.exit_code == 0


def result_of(token: str, exits: list[RankExit]) -> Result:
    """The attempt's result. A cause outside the stack comes first, since it makes the attempt `lost`, not failed."""
    if all(rank.succeeded for rank in exits):
        return Result(token, "ok")
    raised = sorted((rank for rank in exits if rank.status), key=lambda rank: rank.failed_at)
    causes = [rank for rank in raised if not PEER_WENT_AWAY.search(rank.message)]
    died = [rank for rank in exits if not (rank.succeeded or rank.status or rank.stopped_for)]
    hung = [rank for rank in exits if rank.stopped_for == "hang"]

    if out_of_memory := [rank for rank in exits if rank.out_of_memory and not rank.stopped_for]:
        return Result(token, "lost", "a process was killed for lack of host memory", out_of_memory[0].rank)
    if (suspended_s := max(rank.suspended_s for rank in exits)) > _LONG_SUSPENSION_S:
        return Result(token, "lost", f"it failed after its job was suspended for {suspended_s:.0f} s")
    if killed := [rank for rank in died if exit_codes.is_from_outside(rank.exit_code)]:
        return _death(token, killed[0], "lost")
    if halted := [rank for rank in exits if rank.halted]:
        return Result(token, "lost", "the process was stopped by a signal, and not continued", halted[0].rank)
    if without_folder := [rank for rank in died if rank.exit_code == exit_codes.NO_FOLDER]:
        return Result(token, "lost", "the process could not use the run's folder", without_folder[0].rank)
    if outside := [rank for rank in raised if rank.status == "lost"]:
        return _error(token, outside[0])
    if causes:
        return _error(token, causes[0])
    if crashed := [rank for rank in died if not _outside_cause(rank)]:
        return _death(
            token, crashed[0], "worker_fault" if crashed[0].exit_code == exit_codes.NEVER_STARTED else "crash"
        )
    if hung:
        stacks = "\n".join(
            f"Rank {rank.rank}:\n{rank.stack or '(no stack)'}" for rank in sorted(exits, key=lambda rank: rank.rank)
        )
        summary = f"no rank made progress for {max(rank.silent_s for rank in hung):.0f} s"
        return Result(token, "hang", summary, traceback=stacks)
    if died:
        return Result(token, "lost", f"the process aborted: {_outside_cause(died[0])}", died[0].rank, died[0].log_tail)
    if raised:  # only broken connections, and no rank that broke them
        return Result(token, "lost", raised[0].message, raised[0].rank, raised[0].traceback)
    return Result(token, "lost", "the ranks were stopped, and none said why")


def _outside_cause(rank: RankExit) -> str | None:
    found = PEER_WENT_AWAY.search(rank.log_tail) or _MACHINE_FAILED.search(rank.log_tail)
    return found[0] if found else None


def _error(token: str, rank: RankExit) -> Result:
    assert rank.status is not None
    status = "lost" if _MACHINE_FAILED.search(rank.message) else rank.status
    return Result(token, status, rank.message, rank.rank, rank.traceback)


def _death(token: str, rank: RankExit, status: Status) -> Result:
    if rank.exit_code < 0:
        how = f"was ended by signal {-rank.exit_code} ({signal.strsignal(-rank.exit_code)})"
    else:
        how = f"exited with status {rank.exit_code}"
    return Result(token, status, f"the process {how}", rank.rank, _last_log_lines(rank) + rank.stack)


def _last_log_lines(rank: RankExit) -> str:
    """Only the log has an abort's reason. That may differ from run to run, so it stays out of the summary."""
    lines = [line for line in rank.log_tail.splitlines() if line.strip() and not _NATIVE_FRAME.match(line)]
    return "\n".join([LOG_ENDING, *lines[-_LAST_LINES:], "", ""]) if lines else ""
