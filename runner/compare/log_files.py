"""Stores two logs in a run folder, as the two stacks' attempts at one cell."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner import logs
from runner.compare import alignment, large_csv
from runner.errors import UsageError
from runner.judge.logs.coverage import COMPARED_LOGS
from runner.judge.references import ReferenceKey
from runner.logs import discovery, to_records
from runner.logs.log import Log
from runner.plan import log_plan
from runner.protocol.layout import records_file
from runner.protocol.messages import Result
from runner.protocol.records import Recorder
from runner.protocol.version import FORMAT
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.manifest import Manifest, Stack


@dataclass(frozen=True)
class LogSettings:
    """What the user says about two logs."""

    repeats: Sequence[str] = ()  # further logs of the baseline
    pattern: str | None = None
    series: Mapping[str, str] = field(default_factory=dict)  # for both logs: by measure, its name there
    baseline_series: Mapping[str, str] = field(default_factory=dict)
    candidate_series: Mapping[str, str] = field(default_factory=dict)
    precision: str = "unknown"


def store(run: RunFolder, names: Sequence[str], settings: LogSettings) -> Manifest:
    """Fills a new run folder from the two logs and the baseline's repeats. Raises `UsageError` for a bad log."""
    try:
        first, *others = (_read(name, settings, settings.baseline_series) for name in (names[0], *settings.repeats))
        second = _read(names[1], settings, settings.candidate_series)
        discovery.check_chosen(logs.Options(series=settings.series), [first, second])
    except logs.LogError as error:
        raise UsageError(str(error)) from None
    baseline, candidate = alignment.align(first, second)
    attempts = {("baseline", log_plan.CELL_ID): baseline, ("candidate", log_plan.CELL_ID): candidate}
    for number, other in enumerate(others, start=1):
        _, repeat = alignment.align(baseline, other)
        attempts["baseline", ReferenceKey("control", log_plan.CELL_ID).task(number)] = repeat
    manifest = _manifest(names, len(others), baseline.steps[-1])
    run.begin(manifest)
    for (stack, task), log in attempts.items():
        _write(run, stack, task, log, settings.precision)
    return manifest


def _read(name: str, settings: LogSettings, own_series: Mapping[str, str]) -> Log:
    options = logs.Options(settings.pattern, {**settings.series, **own_series}, read_numbers=large_csv.read_numbers)
    log = discovery.read(str(Path(name).expanduser()), options)
    discovery.check_chosen(logs.Options(series=own_series), [log])
    return log


def _manifest(names: Sequence[str], repeats: int, steps: int) -> Manifest:
    return Manifest(
        sweep=None,
        asked={},
        isolation="",
        plan=log_plan.plan(steps, repeats),
        stacks=[Stack.unknown("baseline", "baseline"), Stack.unknown("candidate", names[1])],
        compared=list(names),
    )


def _write(run: RunFolder, stack: str, task: str, log: Log, precision: str) -> None:
    attempt_spec = AttemptSpec(uuid.uuid4().hex, [1], cold=False, note="", spec={})
    folder = run.path / run.new_attempt(stack, task, attempt_spec)
    with Path(os.devnull).open("wb") as no_heartbeats:
        recorder = Recorder(records_file(folder, 0), no_heartbeats.fileno())
        recorder.write("start", format=FORMAT, token=attempt_spec.token, rank=0)
        recorder.write("facts", inputs=COMPARED_LOGS, logged=True, precision=precision)
        to_records.write(log, recorder)
        recorder.end()
    Result(attempt_spec.token, "ok").write(folder)
