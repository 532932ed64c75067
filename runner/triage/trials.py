"""Each trial is an ordinary run in a folder of its own, so it works on every launcher and carries on when repeated."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.config.record import digest
from runner.formatting import slug
from runner.judge.verdict import Verdict
from runner.plan.request import Request
from runner.protocol.files import read_tail
from runner.report import files, rerun_commands
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest, Stack

Pins = Mapping[str, str]  # the keys of one side, as on the command line
_NEVER_PASSED_ON = ("baseline", "candidate", "out", "waivers", "cells", "confirm", "allow_same")


@dataclass(frozen=True)
class Trial:
    run: RunFolder
    verdict: Verdict | None
    problem: str = ""  # why it has none


@dataclass(frozen=True)
class Trials:
    request: Request
    home: Path
    arguments: Sequence[str]  # the user's own

    def pins(self, stack: Stack) -> dict[str, str]:
        """With `latest` and branches held where the first run found them. A candidate's are what it changes."""
        side = next(side for side in self.request.sides if side.name == stack.name)
        moving = {
            key: as_run for key in stack.named if (as_run := rerun_commands.as_resolved(stack, key)) != stack.named[key]
        }
        return side.named | moving

    def ends(self, manifest: Manifest, candidate: Stack) -> tuple[Pins, Pins]:
        return self.pins(manifest.baseline), {} if candidate is manifest.baseline else self.pins(candidate)

    def command(self, baseline: Pins, candidate: Pins, *more: str, without: Collection[str] = ()) -> list[str]:
        dropped = {*_NEVER_PASSED_ON, *without}
        kept = [word for word in self.arguments if word.lstrip("+~").partition("=")[0].partition(".")[0] not in dropped]
        sides = [
            f"{role}.{key}={value}"
            for role, pins in (("baseline", baseline), ("candidate", candidate))
            for key, value in pins.items()
            if key not in without
        ]
        # A sweep's file may name stacks too. The first of each pair makes sure that there is something to delete.
        cleared = [word for role in ("baseline", "candidate") for word in (f"{role}={{env:{{}}}}", f"~{role}")]
        return [*kept, *cleared, *sides, "allow_same=true", "confirm=false", "waivers=null", *more]

    def run(self, commands: Sequence[tuple[str, Sequence[str]]]) -> list[Trial]:
        """All at once. Each comes with a name for its folder."""
        self.home.mkdir(parents=True, exist_ok=True)
        runs = [
            RunFolder(self.home / f"{slug(name.replace('.', '_'))}-{digest([name, words])[:6]}")
            for name, words in commands
        ]
        started: list[subprocess.Popen[bytes]] = []
        try:
            started.extend(
                _start(run, words) for run, (_, words) in zip(runs, commands, strict=True) if not _finished(run)
            )
            for process in started:
                process.wait()
        finally:
            for process in started:
                process.terminate()
                process.wait()
        return [Trial(run, verdict := _finished(run), "" if verdict else _problem(run)) for run in runs]


def _finished(run: RunFolder) -> Verdict | None:
    verdict = files.stored_verdict(run)
    return verdict if verdict and not verdict.unfinished else None


def _start(run: RunFolder, words: Sequence[str]) -> subprocess.Popen[bytes]:
    while run.holds_a_run() and run.is_owned():  # by a trial that outlived its hunt
        time.sleep(1)
    with _log(run).open("wb") as log:
        command = [sys.executable, "-m", "runner", "run", *words, f"out={run.path}"]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)


def _log(run: RunFolder) -> Path:
    return run.path.with_name(f"{run.path.name}.log")


def _problem(run: RunFolder) -> str:
    _, said, error = read_tail(_log(run), 4000).rpartition("\nerror: ")
    with _log(run).open(errors="replace") as log:
        first = log.read(4000).partition("error: ")[2]
    return " ".join((error if said else first).split())[:240] or f"Its run did not finish; see {_log(run)}."
