"""Begins a run in its folder, or finds the one that is there."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from typing import Any

import yaml

from runner.config.record import digest
from runner.config.secrets import mask_override, mask_secrets, without_credentials
from runner.config.settings import Settings
from runner.errors import UsageError
from runner.plan import command_files
from runner.plan.request import RunRequest
from runner.plan.sides import Side
from runner.protocol.version import FORMAT
from runner.scheduler import model_download, worker_source, workloads
from runner.scheduler.workloads.built_in import DOCUMENTS
from runner.stacks.prepare import PreparedStack
from runner.stacks.specs import StackSpec
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest, Stack

_DIFFERENCES_SHOWN = 3


def identity(request: RunRequest, specs: list[StackSpec]) -> dict[str, Any]:
    """All that decides what is measured. A command resumes a run only if this is the same.

    Bands, waivers, time limits and `diagnose` are not part of it, so they may change as a run goes on.
    """
    plan = request.plan
    return {
        **{spec.name: spec.identity() for spec in specs},
        "stack": {name: without_credentials(pin) for name, pin in request.default_pins.items()},
        "site": {"env": mask_secrets(site_env(request.settings))},
        "launcher": request.settings.launcher.name,
        "isolation": isolation(request),
        **plan.model_dump(exclude={"cells", "skipped", "controls", "requested", "peak_tflops", "warnings"}),
        **({} if request.settings.confirm else {"confirm": False}),
        "model folders": {name: model_download.stamp(item.folder) for name, item in plan.models.items() if item.folder},
        "cells": ", ".join(sorted(cell.id for cell in plan.cells)),
        "what must be tested": sorted(item.name for item in plan.requested if not item.cells),
        "their settings": digest([{cell.id: cell.model_dump() for cell in plan.cells}, plan.controls]),
        "the runner's worker": worker_source.version(),
    }


def site_env(settings: Settings) -> dict[str, str]:
    """The site's environment variables, as text."""
    return {name: str(value) for name, value in settings.site.env.items()}


def isolation(request: RunRequest) -> str:
    """`fork` or `spawn`. Even with `fork`, the worker spawns if its imports may have initialised the GPU's driver."""
    if request.settings.isolation:
        return request.settings.isolation
    return "fork" if workloads.of(request.plan).gains_from_forking() else "spawn"


def find_run(run: RunFolder, asked: dict[str, Any]) -> Manifest | None:
    """The run to resume, or None where the folder is free for a new one. Raises `UsageError` if it is neither."""
    if not run.holds_a_run():
        run.check_free()
        return None
    manifest = run.manifest()
    edits = command_files.changes(manifest.job_sources)
    if differences := [*_differences(manifest.asked, asked, ""), *edits][:_DIFFERENCES_SHOWN]:
        raise UsageError(
            f"out={run.path} holds a different run: {'; '.join(differences)}. Use another out=, or repeat that "
            "run's command to carry it on."
        )
    return manifest


def describe(request: RunRequest, asked: dict[str, Any], stacks: list[Stack], sources: dict[str, str]) -> Manifest:
    """The manifest of a new run. `asked` is its `identity`, and `sources` has each pretrained model's folder."""
    return Manifest(
        id=uuid.uuid4().hex[:12],
        seal=uuid.uuid4().hex[:12],
        sweep=request.settings.sweep,
        arguments=list(request.arguments),
        asked=asked,
        isolation=isolation(request),
        plan=request.plan,
        sources=sources,
        job_sources=workloads.of(request.plan).source_digests(),
        stacks=[
            stack.model_copy(update={"named": _named(side)}) for stack, side in zip(stacks, request.sides, strict=True)
        ],
    )


def _named(side: Side) -> dict[str, str]:
    return {key: mask_override(key, value) for key, value in side.named.items()}


def begin(
    run: RunFolder, request: RunRequest, asked: dict[str, Any], stacks: list[PreparedStack], sources: dict[str, str]
) -> Manifest:
    """Writes a new run's manifest. The caller holds the run's lock."""
    if find_run(run, asked):
        raise UsageError(f"Another command began a run in {run.path} meanwhile. Repeat this one to carry it on.")
    manifest = describe(request, asked, [ready.stack for ready in stacks], sources)
    run.begin(manifest)
    return manifest


def stage_files(run: RunFolder, request: RunRequest) -> None:
    """Writes what the jobs need beside their stacks, and what an earlier command may not have lived to write."""
    resolved = yaml.safe_dump(_public(request.settings.model_dump()), sort_keys=False, allow_unicode=True)
    run.write("config.yaml", f"# format {FORMAT}\n{resolved}")
    run.write_locks(run.manifest())
    worker_source.stage(run)
    if request.documents:
        run.write(DOCUMENTS, json.dumps({"format": FORMAT, "documents": request.documents}))
    workloads.of(request.plan).stage_files(run)


def _differences(stored_value: Any, asked_value: Any, path: str) -> Iterator[str]:
    if isinstance(stored_value, dict) and isinstance(asked_value, dict):
        for key in {**asked_value, **stored_value}:
            yield from _differences(stored_value.get(key), asked_value.get(key), f"{path}.{key}" if path else key)
    elif stored_value != asked_value:
        yield f"{path} is {_brief(stored_value)} there and {_brief(asked_value)} here"


def _brief(value: Any) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def _public(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _public(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(item, key) for item in value]
    return mask_secrets({key: value})[key] if isinstance(value, str) else value
