"""The `logs` verb."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import time
from collections.abc import Iterator
from pathlib import Path

from runner.cli.console import say
from runner.errors import UsageError, require_a_cell
from runner.formatting import strip_control_codes
from runner.scheduler import background
from runner.scheduler.job_inspector import JobInspector
from runner.store.folder import RunFolder

_FOLLOW_S = 1.0
_CHUNK = 1 << 20


def main(options: argparse.Namespace) -> int:
    """Prints the logs, and with `--follow` goes on until the run's jobs end."""
    run = RunFolder(options.folder)
    known = sorted(
        {*(cell.id for cell in run.manifest().plan.cells), *(folder.name for folder in run.path.glob("attempts/*/*"))}
    )
    for pattern in options.tasks:
        require_a_cell(pattern, known, "")
    printer = _Printer(run)
    for _ in _polls(run, options.follow):
        for log in _logs(run, options.tasks):
            if log.is_file() and not log.is_symlink():
                printer.catch_up(log)
    if printer.last is None:
        say("Nothing has been logged yet.")
    return 0


def _polls(run: RunFolder, follow: bool) -> Iterator[None]:
    """Yields whenever there may be more to print. With no controller at work, polling fetches a cluster's logs."""
    while True:
        while follow and run.is_owned():
            yield
            time.sleep(_FOLLOW_S)
        # A folder that was copied off its cluster is still read.
        with contextlib.suppress(UsageError), JobInspector(run) as inspector:
            while inspector.live() and follow and not run.is_owned():
                yield
                time.sleep(_FOLLOW_S)
        if not (follow and run.is_owned()):
            yield
            return


def _logs(run: RunFolder, patterns: list[str]) -> list[Path]:
    if not patterns:
        of_jobs = [
            log for job in run.job_folders() for suffix in ("out", "log") for log in sorted(job.glob(f"*.{suffix}"))
        ]
        return [*run.path.glob(background.LOG), *of_jobs]
    attempts = [
        folder
        for folder in run.attempt_folders()
        if any(fnmatch.fnmatch(folder.parent.name, pattern) for pattern in patterns)
    ]
    return [log for attempt in attempts for log in sorted(attempt.rglob("rank-*.log"))]


class _Printer:
    """Prints what is new in each file, under its name."""

    def __init__(self, run: RunFolder) -> None:
        self._root = run.path
        self._read: dict[Path, int] = {}
        self.last: Path | None = None

    def catch_up(self, log: Path) -> None:
        with log.open("rb") as file:
            file.seek(min(self._read.get(log, 0), log.stat().st_size))  # the log may have been truncated
            while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
                if self.last != log:
                    if self.last is not None:
                        print()
                    print(f"==> {log.relative_to(self._root)} <==")
                    self.last = log
                text = chunk.decode(errors="replace").replace("\r", "\n")
                print(strip_control_codes(text), end="", flush=True)
            self._read[log] = file.tell()
