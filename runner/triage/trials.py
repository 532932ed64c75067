"""Runs the trials of `bisect`, `minimize` and `upgrade`.

Each trial is an ordinary run in a folder of its own, so it works on every launcher, and resumes when repeated.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.config.record import digest
from runner.errors import BAD_USAGE
from runner.formatting import slug
from runner.judge.verdict import Verdict
from runner.plan.request import RunRequest
from runner.protocol.files import read_tail
from runner.report import files, rerun_commands
from runner.store.folder import RunFolder
from runner.store.manifest import Lock, Manifest, Stack

Pins = Mapping[str, str]  # the keys of one side, as on the command line
UNCHANGED = {"env.QUALIFY_UNCHANGED": "1"}  # a run has a candidate only if something is named for it
_DROPPED_SETTINGS = ("out", "waivers", "cells", "confirm", "diagnose", "allow_same")


@dataclass(frozen=True)
class Trial:
    """The result of one trial."""

    run: RunFolder
    verdict: Verdict | None
    problem: str = ""  # why it has no verdict
    was_refused: bool = False  # its run ended as bad usage


@dataclass(frozen=True)
class Trials:
    """Builds the command lines of trials from the user's own, and runs them in folders under `home`."""

    request: RunRequest
    home: Path
    arguments: Sequence[str]  # as the user typed them
    baseline_lock: Lock | None = None  # with one, trials that were run from another baseline are not carried on

    def ends(self, manifest: Manifest, candidate: Stack) -> tuple[Pins, Pins]:
        """Returns the baseline's pins, and what the candidate changes."""
        baseline_pins = self.frozen_pins(manifest.baseline)
        if candidate is manifest.baseline:
            return baseline_pins, {}
        return baseline_pins, self.frozen_pins(candidate)

    def arguments_for(
        self, baseline: Pins, candidate: Pins, *overrides: str, without: Collection[str] = ()
    ) -> list[str]:
        """Builds a trial's arguments: the user's, with other stacks and `overrides`, less the settings in `without`."""
        dropped = {*_DROPPED_SETTINGS, *without}
        arguments = [argument for argument in self.arguments if _top_level_key(argument) not in dropped]
        kept = [{key: value for key, value in pins.items() if key not in without} for pins in (baseline, candidate)]
        arguments = with_stacks(arguments, *kept)
        return [*arguments, "allow_same=true", "confirm=false", "diagnose=false", "waivers=null", *overrides]

    def run(self, commands: Sequence[tuple[str, Sequence[str]]], *options: str) -> list[Trial]:
        """Runs trials at the same time, each given as a name and its arguments. `options` may differ on a resume.

        A finished trial is started too. It then trains nothing, but checks that the user's files are as they were.
        """
        self.home.mkdir(parents=True, exist_ok=True)
        runs = [self._folder(name, arguments) for name, arguments in commands]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for run, (_, arguments) in zip(runs, commands, strict=True):
                processes.append(_start(run, [*arguments, *options]))
            statuses = [process.wait() for process in processes]
        finally:
            for process in processes:
                process.terminate()
                process.wait()
        return [_read_trial(run, status) for run, status in zip(runs, statuses, strict=True)]

    def _folder(self, name: str, arguments: Sequence[str]) -> RunFolder:
        return RunFolder(
            self.home / f"{slug(name.replace('.', '_'))}-{digest([name, arguments, self.baseline_lock])[:6]}"
        )

    def frozen_pins(self, stack: Stack) -> dict[str, str]:
        """Returns a side's pins, with `latest` and branches replaced by what the first run resolved them to."""
        side = next(side for side in self.request.sides if side.name == stack.name)
        pins = dict(side.named)
        for key, as_typed in stack.named.items():
            resolved = rerun_commands.as_resolved(stack, key)
            if resolved != as_typed:
                pins[key] = resolved
        return pins


def with_stacks(arguments: Sequence[str], baseline: Pins, candidate: Pins) -> list[str]:
    """The arguments, with these stacks in place of any that they or a sweep's file name."""
    stacks = {"baseline": baseline, "candidate": candidate}
    replaced = [argument for argument in arguments if _top_level_key(argument) not in stacks]
    for role in stacks:
        replaced += [role + "={env:{}}", f"~{role}"]  # Hydra can delete only a key that exists, so it is set first
    for role, pins in stacks.items():
        replaced += [f"{role}.{key}={value}" for key, value in pins.items()]
    return replaced


def path_list(paths: Iterable[Path | str]) -> str:
    """Formats paths as the value of an override. They are quoted, since a path may hold a comma."""
    return "[" + ",".join(json.dumps(str(path), ensure_ascii=False) for path in paths) + "]"


def _top_level_key(argument: str) -> str:
    key = argument.lstrip("+~").partition("=")[0]
    return key.partition(".")[0]


def _read_trial(run: RunFolder, status: int) -> Trial:
    """The exit status must be the verdict's, or that is an earlier command's."""
    verdict = files.stored_verdict(run)
    if verdict is None or verdict.unfinished or verdict.exit_status != status:
        return Trial(run, None, _error_message(run), was_refused=status == BAD_USAGE)
    return Trial(run, verdict)


def _start(run: RunFolder, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
    while run.holds_a_run() and run.is_owned():  # by a trial that has outlived its command
        time.sleep(1)
    with _log_file(run).open("wb") as log:
        command = [sys.executable, "-m", "runner", "run", *arguments, f"out={run.path}"]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)


def _log_file(run: RunFolder) -> Path:
    return run.path.with_name(f"{run.path.name}.log")


def _error_message(run: RunFolder) -> str:
    """Takes the last error from the end of the trial's log, or else the first from its start."""
    _, marker, message = read_tail(_log_file(run), 4000).rpartition("\nerror: ")
    if not marker:
        with _log_file(run).open(errors="replace") as log:
            message = log.read(4000).partition("error: ")[2]
    one_line = " ".join(message.split())
    if not one_line:
        return f"Its run did not finish; see {_log_file(run)}."
    return one_line[:240]
