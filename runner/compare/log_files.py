"""Stores two logs as the two stacks' attempts at one command."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from runner import logs
from runner.compare import alignment
from runner.errors import UsageError
from runner.judge.references import COMPARED_LOGS, ReferenceKey
from runner.logs import discovery, to_records
from runner.logs.curves import Log
from runner.plan import axes, request
from runner.plan.cells import PlannedCommand
from runner.protocol.layout import records_file
from runner.protocol.messages import Result
from runner.protocol.records import Recorder
from runner.protocol.version import FORMAT
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.manifest import Manifest, Stack

_CELL = "logs"


def store(
    run: RunFolder, names: Sequence[str], repeats: Sequence[str], pattern: str | None, precision: str
) -> Manifest:
    """Fills a new run folder from the two logs and the baseline's `repeats`. Raises `UsageError` for a bad log."""
    try:
        logs.compiled(pattern)
        first, second, *others = (discovery.read(str(Path(name).expanduser()), pattern) for name in (*names, *repeats))
    except logs.LogError as error:
        raise UsageError(str(error)) from None
    baseline, candidate = alignment.align(first, second)
    attempts = {("baseline", _CELL): baseline, ("candidate", _CELL): candidate}
    for number, other in enumerate(others, start=1):
        attempts["baseline", ReferenceKey("control", _CELL).task(number)] = alignment.align(baseline, other)[1]
    manifest = _manifest(names, len(others), max(baseline.curves["loss"]))
    run.begin(manifest)
    for (stack, task), log in attempts.items():
        _write(run, stack, task, log, precision)
    return manifest


def _manifest(names: Sequence[str], repeats: int, steps: int) -> Manifest:
    plain = request.read(["matrix.nodes=1", "procs_per_node=1", "device=cpu"]).plan
    own: dict[str, object] = {
        "id": _CELL,
        "reference_group": _CELL,
        "axes": axes.BUILT_IN.defaults | {"scenario": "command"},
        "ds_config": None,
        "shown": [],
    }
    cell = plain.cells[0].model_copy(update=own)
    job = PlannedCommand(run="", repeats=repeats)
    return Manifest(
        sweep=None,
        asked={},
        isolation="",
        plan=plain.model_copy(
            update={"cells": [cell], "controls": {_CELL: cell}, "steps": max(2, steps), "command": job, "requested": []}
        ),
        stacks=[Stack.unknown("baseline", "baseline"), Stack.unknown("candidate", names[1])],
        compared=list(names),
    )


def _write(run: RunFolder, stack: str, task: str, log: Log, precision: str) -> None:
    attempt_spec = AttemptSpec(uuid.uuid4().hex, [1], cold=False, note="", spec={})
    folder = run.path / run.new_attempt(stack, task, attempt_spec)
    with Path(os.devnull).open("wb") as unheard:
        recorder = Recorder(records_file(folder, 0), unheard.fileno())
        recorder.write("start", format=FORMAT, token=attempt_spec.token, rank=0)
        recorder.write("facts", inputs=COMPARED_LOGS, logged=True, precision=precision)
        to_records.write(log, recorder, precision)
        recorder.end()
    Result(attempt_spec.token, "ok").write(folder)
