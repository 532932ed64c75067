"""From how each rank ended to how the attempt ended. One rank's failure makes its peers fail too."""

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
_MACHINE_GAVE_OUT = re.compile(
    r"no space left on device|disk quota exceeded|stale file handle|input/output error"
    r"|transport endpoint|no route to host|network is unreachable|\[Errno 12\]|file write failed|unexpected pos \d"
    r"|uncorrectable (ECC|NVLink) error|fallen off the bus|devices?(\(s\))? (is/are|are) busy or unavailable"
    r"|(killed|terminated) signal terminated program|ninja: build stopped: interrupted",
    re.IGNORECASE,
)
_LONG_PAUSE_S = 60  # beyond this, the libraries' own time-outs may fire on waking
_LAST_LINES = 6
_NATIVE_FRAME = re.compile(r"\s*(frame )?#\d+\b")


@dataclass(frozen=True)
class RankExit:
    rank: int
    exit_code: int  # negative for a signal
    stopped_for: str | None = None  # set where the parent ended it: "hang", or "peer" after another's failure
    silent_s: float = 0.0
    stack: str = ""
    last_words: str = ""  # the end of its log, where it aborted
    out_of_memory: bool = False
    paused_s: float = 0.0
    halted: bool = False  # it, or a program of its, stood stopped by a signal
    status: Status | None = None  # this and the rest are set where the rank raised
    message: str = ""
    traceback: str = ""
    failed_at: float = 0.0

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0


def result_of(token: str, ends: list[RankExit]) -> Result:
    if all(end.succeeded for end in ends):
        return Result(token, "ok")
    raised = sorted((end for end in ends if end.status), key=lambda end: end.failed_at)
    causes = [end for end in raised if not PEER_WENT_AWAY.search(end.message)]
    died = [end for end in ends if not (end.succeeded or end.status or end.stopped_for)]
    hung = [end for end in ends if end.stopped_for == "hang"]

    if starved := [end for end in ends if end.out_of_memory and not end.stopped_for]:
        return Result(token, "lost", "a process was killed for lack of host memory", starved[0].rank)
    if (paused_s := max(end.paused_s for end in ends)) > _LONG_PAUSE_S:
        return Result(token, "lost", f"it failed after its job was suspended for {paused_s:.0f} s")
    if killed := [end for end in died if exit_codes.is_from_outside(end.exit_code)]:
        return _death(token, killed[0], "lost")
    if halted := [end for end in ends if end.halted]:
        return Result(token, "lost", "the process was stopped by a signal, and not continued", halted[0].rank)
    if mute := [end for end in died if end.exit_code == exit_codes.NO_FOLDER]:
        return Result(token, "lost", "the process could not use the run's folder", mute[0].rank)
    if outside := [end for end in raised if end.status == "lost"]:
        return _error(token, outside[0])
    if causes:
        return _error(token, causes[0])
    if own := [end for end in died if not _outside_cause(end)]:
        return _death(token, own[0], "worker_fault" if own[0].exit_code == exit_codes.NEVER_STARTED else "crash")
    if hung:
        stacks = "\n".join(f"Rank {end.rank}:\n{end.stack or '(no stack)'}" for end in sorted(ends, key=_number))
        summary = f"no rank made progress for {max(end.silent_s for end in hung):.0f} s"
        return Result(token, "hang", summary, traceback=stacks)
    if died:
        return Result(
            token, "lost", f"the process aborted: {_outside_cause(died[0])}", died[0].rank, died[0].last_words
        )
    if raised:  # only broken connections, and no rank that broke them
        return Result(token, "lost", raised[0].message, raised[0].rank, raised[0].traceback)
    return Result(token, "lost", "the ranks were stopped, and none said why")


def _outside_cause(end: RankExit) -> str | None:
    found = PEER_WENT_AWAY.search(end.last_words) or _MACHINE_GAVE_OUT.search(end.last_words)
    return found[0] if found else None


def _number(end: RankExit) -> int:
    return end.rank


def _error(token: str, end: RankExit) -> Result:
    assert end.status is not None
    status = "lost" if _MACHINE_GAVE_OUT.search(end.message) else end.status
    return Result(token, status, end.message, end.rank, end.traceback)


def _death(token: str, end: RankExit, status: Status) -> Result:
    if end.exit_code < 0:
        how = f"was ended by signal {-end.exit_code} ({signal.strsignal(-end.exit_code)})"
    else:
        how = f"exited with status {end.exit_code}"
    return Result(token, status, f"the process {how}", end.rank, _log_ending(end) + end.stack)


def _log_ending(end: RankExit) -> str:
    """An abort's reason is only there. It may differ from run to run, so it stays out of the summary."""
    lines = [line for line in end.last_words.splitlines() if line.strip() and not _NATIVE_FRAME.match(line)]
    return "\n".join([LOG_ENDING, *lines[-_LAST_LINES:], "", ""]) if lines else ""
