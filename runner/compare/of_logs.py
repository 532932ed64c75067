"""Stores two logs as the two stacks' attempts at one command."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from runner.compare import aligning
from runner.errors import UsageError
from runner.judge.yardstick import Target
from runner.plan import axes, request
from runner.plan.cells import OwnJob
from runner.store.folder import RunFolder, Ticket
from runner.store.manifest import Manifest, Stack
from runner.worker import logs
from runner.worker.logs import finding
from runner.worker.protocol import FORMAT, Result, records_file
from runner.worker.records import Recorder

_CELL = "logs"


def store(
    run: RunFolder, names: Sequence[str], repeats: Sequence[str], pattern: str | None, precision: str
) -> Manifest:
    try:
        logs.compiled(pattern)
        first, second, *others = (finding.named(str(Path(name).expanduser()), pattern) for name in (*names, *repeats))
    except logs.LogError as error:
        raise UsageError(str(error)) from None
    baseline, candidate = aligning.align(first, second)
    attempts = {("baseline", _CELL): baseline, ("candidate", _CELL): candidate}
    for number, other in enumerate(others, start=1):
        attempts["baseline", Target("control", _CELL).task(number)] = aligning.align(baseline, other)[1]
    manifest = _manifest(names, len(others), max(baseline.curves["loss"]))
    run.begin(manifest)
    for (stack, task), log in attempts.items():
        _write(run, stack, task, log, precision)
    return manifest


def _manifest(names: Sequence[str], repeats: int, steps: int) -> Manifest:
    plain = request.read(["matrix.nodes=1", "procs_per_node=1", "device=cpu"]).plan
    own: dict[str, object] = {
        "id": _CELL,
        "family": _CELL,
        "axes": axes.DEFAULTS | {"scenario": "command"},
        "ds_config": None,
        "shown": [],
    }
    cell = plain.cells[0].model_copy(update=own)
    job = OwnJob(run="", repeats=repeats)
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


def _write(run: RunFolder, stack: str, task: str, log: logs.Log, precision: str) -> None:
    ticket = Ticket(uuid.uuid4().hex, [1], cold=False, note="", spec={})
    folder = run.path / run.new_attempt(stack, task, ticket)
    with Path(os.devnull).open("wb") as unheard:
        recorder = Recorder(records_file(folder, 0), unheard.fileno())
        recorder.write("start", format=FORMAT, token=ticket.token, rank=0)
        recorder.write("facts", inputs="the logs' own", logged=True, precision=precision)
        logs.record(log, recorder.write, precision)
        recorder.end()
    Result(ticket.token, "ok").write(folder)
