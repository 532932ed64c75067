"""Asks for probes in the processes of the user's command, and moves what they record into this rank's records."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...protocol import probe_request
from ...protocol.interleaving import Interleaving
from ...protocol.probe_request import ProbeRequest
from ...protocol.task_specs import CommandSpec
from ..compat import patches
from ..context import Context
from ..saved import folders

_PACKAGE = Path(__file__).absolute().parents[2]
_SEEDED = "A command's Python, numpy and torch generators are seeded as torch is imported. Its own seeds replace that."


def folder(context: Context) -> Path:
    """Where the processes that this rank starts in this phase write."""
    return context.scratch / f"probes-{context.phase}-{context.rank}"


def variables(context: Context, spec: CommandSpec, resumes: bool) -> dict[str, str]:
    """The environment variables that attach the probes. Call it before this process's own are copied."""
    if not spec.probes:
        return {}
    folder(context).mkdir(parents=True, exist_ok=True)
    request = ProbeRequest(
        package=str(_PACKAGE),
        folder=str(folder(context)),
        scratch=str(context.scratch),
        seed=int(spec.values["seed"]),
        first_step=int(spec.values["resume_step"]) if resumes else 0,
        last_step=spec.last_step,
        noise_seed=spec.noise_seed,
        timed_steps=spec.timed_steps,
        profiled=spec.profiled,
        interleaving=_with_absolute_paths(context.interleaving) if context.interleaving else None,
        will_resume=bool(spec.resume) and not resumes,
        as_production=spec.as_production,
        traced_steps=spec.traced_steps,
        old_settings=spec.old_settings,
    )
    if not spec.timed_steps:
        patches.disable_flight_recorder()
        changes = [_SEEDED, patches.NO_RECORDER]
        if not context.placement.on_gpus:
            changes.append(patches.ONE_GLOO_THREAD)
        context.recorder.write("facts", changes=changes)
    return {
        probe_request.VARIABLE: json.dumps(asdict(request)),
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # the order of a set can decide that of the data
    }


def _with_absolute_paths(interleaving: Interleaving) -> dict[str, Any]:
    """The job has a working directory of its own."""
    return asdict(interleaving) | {"folders": [str(Path(folder).absolute()) for folder in interleaving.folders]}


def collect(context: Context, resumes: bool) -> None:
    """Writes a record for each process that trained, and one of all their notes. store/probed.py reads them."""
    for path in sorted(folder(context).glob(f"*{probe_request.RECORDS_SUFFIX}")):
        if records := list(_lines(path)):
            context.recorder.write("probed", resumed=resumes, records=records)
    notes = [note for note in _notes(folder(context)) if note["kind"] != "saved"]
    if notes and not resumes:
        context.recorder.write("probe_notes", notes={note["kind"]: note["value"] for note in reversed(notes)})


def record_saved_files(context: Context, output: Path, training_phase: int) -> None:
    """Reads what the job has saved, if the probes were attached to it. One rank calls it, once the job has ended."""
    of_all_ranks = list(context.scratch.glob(f"probes-{training_phase}-*"))
    if not any(any(path.glob(f"*{probe_request.RECORDS_SUFFIX}")) for path in of_all_ranks):
        return
    noted: dict[str, int] = {}
    for note in (note for path in of_all_ranks for note in _notes(path) if note["kind"] == "saved"):
        path, written_at = note["value"]
        noted[path] = max(written_at, noted.get(path, 0))
    with context.recorder.doing("reading the saved files"):
        found = folders.find(output, noted)
        saved = {name: folders.describe(files, context.recorder.alive) for name, files in found.items()}
    context.recorder.write("facts", saved=saved)


def _notes(probes_folder: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(probes_folder.glob(f"*{probe_request.NOTES_SUFFIX}")):
        yield from _lines(path)


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a process that was killed in the middle of a line
            yield json.loads(line)
