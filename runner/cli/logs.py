"""The `logs` verb."""

from __future__ import annotations

import argparse
import fnmatch
import re
import time
from pathlib import Path

from runner.cli import background
from runner.cli.console import say
from runner.errors import UsageError, nearest
from runner.rounds.watch import Onlooker
from runner.store.folder import RunFolder

_FOLLOW_S = 1.0
_ASK_AGAIN_S = 15.0
_CHUNK = 1 << 20
_CONTROL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(options: argparse.Namespace) -> int:
    run = RunFolder(options.folder)
    known = sorted(
        {*(cell.id for cell in run.manifest().plan.cells), *(one.name for one in run.path.glob("attempts/*/*"))}
    )
    for pattern in options.tasks:
        if not fnmatch.filter(known, pattern):
            hint = f"Did you mean {close}?" if (close := nearest(pattern, known)) else "verdict.json lists them."
            raise UsageError(f"'{pattern}' matches no cell of this run. {hint}")
    printer, asked_at, at_work = _Printer(run), -_ASK_AGAIN_S, options.follow
    while True:
        if at_work and not run.is_owned() and time.monotonic() - asked_at >= _ASK_AGAIN_S:
            asked_at, at_work = time.monotonic(), bool(Onlooker(run).live())
        for log in _logs(run, options.tasks):
            printer.catch_up(log)
        if not at_work:
            break
        time.sleep(_FOLLOW_S)
    if printer.last is None:
        say("Nothing has been logged yet.")
    return 0


def _logs(run: RunFolder, patterns: list[str]) -> list[Path]:
    if not patterns:
        of_jobs = [
            log for job in run.job_folders() for suffix in ("out", "log") for log in sorted(job.glob(f"*.{suffix}"))
        ]
        return [*run.path.glob(background.LOG), *of_jobs]
    attempts = [one for one in run.attempt_folders() if any(fnmatch.fnmatch(one.parent.name, own) for own in patterns)]
    return [log for attempt in attempts for log in sorted(attempt.rglob("rank-*.log"))]


class _Printer:
    """Prints what is new in each file, under its name."""

    def __init__(self, run: RunFolder) -> None:
        self._root = run.path
        self._read: dict[Path, int] = {}
        self.last: Path | None = None

    def catch_up(self, log: Path) -> None:
        with log.open("rb") as file:
            file.seek(self._read.get(log, 0))
            while lines := file.readlines(_CHUNK):
                if self.last != log:
                    print(f"{'' if self.last is None else chr(10)}==> {log.relative_to(self._root)} <==")
                    self.last = log
                text = b"".join(lines).decode(errors="replace").replace("\r", "\n")
                print(_CONTROL_CODES.sub("", text), end="", flush=True)
            self._read[log] = file.tell()
