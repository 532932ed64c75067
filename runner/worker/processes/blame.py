"""From how each rank ended to how the attempt ended. One rank's failure makes its peers fail too."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from ..protocol import Result, Status
from .rank import EXIT_NEVER_STARTED

_OWN_DOING = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}
PEER_WENT_AWAY = re.compile(
    r"connection (closed|reset|was likely closed)|broken pipe|remote process exit|failed to recv|socket closed",
    re.IGNORECASE,
)
_MACHINE_GAVE_OUT = re.compile(r"no space left on device|disk quota exceeded|stale file handle", re.IGNORECASE)


@dataclass(frozen=True)
class RankEnd:
    rank: int
    exit_code: int  # negative for a signal
    stopped_for: str | None = None  # set where the parent ended it: "hang", or "peer" after another's failure
    silent_s: float = 0.0
    stack: str = ""
    status: Status | None = None  # this and the rest are set where the rank raised
    message: str = ""
    traceback: str = ""
    failed_at: float = 0.0

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0


def blame(token: str, ends: list[RankEnd]) -> Result:
    if all(end.succeeded for end in ends):
        return Result(token, "ok")
    raised = sorted((end for end in ends if end.status), key=lambda end: end.failed_at)
    causes = [end for end in raised if not PEER_WENT_AWAY.search(end.message)]
    died = [end for end in ends if not (end.succeeded or end.status or end.stopped_for)]
    hung = [end for end in ends if end.stopped_for == "hang"]

    if killed := [end for end in died if end.exit_code < 0 and -end.exit_code not in _OWN_DOING]:
        return _death(token, killed[0], "lost")
    if causes:
        return _error(token, causes[0])
    if died:
        return _death(token, died[0], "worker_fault" if died[0].exit_code == EXIT_NEVER_STARTED else "crash")
    if hung:
        stacks = "\n".join(f"Rank {end.rank}:\n{end.stack or '(no stack)'}" for end in sorted(ends, key=_number))
        summary = f"no rank made progress for {max(end.silent_s for end in hung):.0f} s"
        return Result(token, "hang", summary, traceback=stacks)
    if raised:  # only broken connections, and no rank that broke them
        return Result(token, "lost", raised[0].message, raised[0].rank, raised[0].traceback)
    return Result(token, "lost", "the ranks were stopped, and none said why")


def _number(end: RankEnd) -> int:
    return end.rank


def _error(token: str, end: RankEnd) -> Result:
    assert end.status is not None
    status = "lost" if _MACHINE_GAVE_OUT.search(end.message) else end.status
    return Result(token, status, end.message, end.rank, end.traceback)


def _death(token: str, end: RankEnd, status: Status) -> Result:
    if end.exit_code < 0:
        how = f"was ended by signal {-end.exit_code} ({signal.strsignal(-end.exit_code)})"
    else:
        how = f"exited with status {end.exit_code}"
    return Result(token, status, f"the process {how}", end.rank, end.stack)
