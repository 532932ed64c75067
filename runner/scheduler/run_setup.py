"""Begins a run in its folder, or takes up the one that is there."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from runner.config.document import Document
from runner.config.record import digest
from runner.config.secrets import fit_to_show, public, without_credentials
from runner.config.settings import Settings
from runner.errors import UsageError
from runner.plan import command, command_files
from runner.plan.request import Request
from runner.plan.sides import Side
from runner.protocol.files import atomic_replace
from runner.protocol.version import FORMAT
from runner.scheduler import model_download, task_requests, worker_source
from runner.stacks.prepare import Ready
from runner.stacks.specs import Spec
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest, Stack

_DIFFERENCES_SHOWN = 3


def identity(request: Request, asked: list[Spec]) -> dict[str, Any]:
    """All that decides what is measured. Bands, waivers and time limits may change as a run goes on."""
    plan = request.plan
    return {
        **{spec.name: spec.identity() for spec in asked},
        "stack": {name: without_credentials(pin) for name, pin in request.default_pins.items()},
        "site": {"env": public(site_env(request.settings))},
        "launcher": request.settings.launcher.name,
        "isolation": isolation(request),
        **plan.model_dump(exclude={"cells", "skipped", "controls", "requested", "peak_tflops", "warnings"}),
        **({} if request.settings.confirm else {"confirm": False}),
        "model folders": {name: model_download.stamp(one.folder) for name, one in plan.models.items() if one.folder},
        "cells": ", ".join(sorted(cell.id for cell in plan.cells)),
        "what must be tested": sorted(one.name for one in plan.requested if not one.cells),
        "their settings": digest([{cell.id: cell.model_dump() for cell in plan.cells}, plan.controls]),
        "the runner's worker": worker_source.version(),
    }


def site_env(settings: Settings) -> dict[str, str]:
    return {name: str(value) for name, value in settings.site.env.items()}


def isolation(request: Request) -> str:
    """Forking has not been shown safe on GPUs, and a command gains nothing from a parent's imports."""
    return request.settings.isolation or ("spawn" if request.plan.device == "cuda" or request.plan.command else "fork")


def stored(run: RunFolder, asked: dict[str, Any]) -> Manifest | None:
    """The run to carry on, or None where the folder is free for a new one."""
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


def describe(request: Request, asked: dict[str, Any], stacks: list[Stack], sources: dict[str, str]) -> Manifest:
    return Manifest(
        id=uuid.uuid4().hex[:12],
        seal=uuid.uuid4().hex[:12],
        sweep=request.settings.sweep,
        arguments=list(request.arguments),
        asked=asked,
        isolation=isolation(request),
        plan=request.plan,
        sources=sources,
        job_sources=command_files.digests(request.plan.command) if request.plan.command else {},
        stacks=[
            stack.model_copy(update={"named": _named(side)}) for stack, side in zip(stacks, request.sides, strict=True)
        ],
    )


def _named(side: Side) -> dict[str, str]:
    return {key: fit_to_show(key, value) for key, value in side.named.items()}


def begin(
    run: RunFolder, request: Request, asked: dict[str, Any], stacks: list[Ready], sources: dict[str, str]
) -> Manifest:
    manifest = describe(request, asked, [ready.stack for ready in stacks], sources)
    run.begin(manifest)
    return manifest


def stage_files(run: RunFolder, request: Request) -> None:
    """What the jobs need beside their stacks, and what an earlier command may not have lived to write."""
    resolved = yaml.safe_dump(_public(request.settings.model_dump()), sort_keys=False, allow_unicode=True)
    run.write("config.yaml", f"# format {FORMAT}\n{resolved}")
    run.write_locks(run.manifest())
    worker_source.stage(run)
    if request.documents:
        run.write(task_requests.DOCUMENTS, json.dumps({"format": FORMAT, "documents": request.documents}))
    if job := request.plan.command:
        for name, source in command.copied(job).items():
            if not (copy := run.path / task_requests.COMMAND_FILES / name).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with atomic_replace(copy) as partial:
                    shutil.copy(source, partial)
        if job.config:
            template = Path(job.config).expanduser()
            run.write(Path(task_requests.COMMAND_CONFIG, template.name), Document.load(template).text)


def _differences(there: Any, here: Any, path: str) -> Iterator[str]:
    if isinstance(there, dict) and isinstance(here, dict):
        for key in {**here, **there}:
            yield from _differences(there.get(key), here.get(key), f"{path}.{key}" if path else key)
    elif there != here:
        yield f"{path} is {_brief(there)} there and {_brief(here)} here"


def _brief(value: Any) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def _public(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _public(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(item, key) for item in value]
    return public({key: value})[key] if isinstance(value, str) else value
