"""Keeps a built-in model's trained weights between runs. They are copied, so that a run folder stands alone."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

from runner.config.record import digest
from runner.protocol.files import atomic_replace
from runner.protocol.input_facts import FACTS_FILE, input_files, is_whole
from runner.scheduler import worker_source, workloads
from runner.stacks import cache
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest

_KIND = "weights"


def restore(run: RunFolder, manifest: Manifest) -> bool:
    """Copies into the run the weights that it lacks and the cache has. Says whether there were any."""
    lacking = [(cache.find(_KIND, key), folder) for key, folder in _weights(run, manifest) if not is_whole(folder)]
    usable = [(kept, folder) for kept, folder in lacking if kept and is_whole(kept)]
    for kept, folder in usable:
        _copy(kept, folder)
    return bool(usable)


def keep(run: RunFolder, manifest: Manifest) -> None:
    """Copies the run's finished weights into the cache."""
    for key, folder in _weights(run, manifest):
        if is_whole(folder):
            cache.ensure(_KIND, key, functools.partial(_copy, folder))


def _weights(run: RunFolder, manifest: Manifest) -> Iterator[tuple[str, Path]]:
    """The cache key and the folder of each built-in model's weights."""
    maker = worker_source.version(
        "worker/inputs", "worker/models", "worker/objectives", "worker/shrink", "worker/tasks"
    )
    workload = workloads.of(manifest.plan)
    for model, task in manifest.plan.models_and_tasks():
        if model in manifest.sources:
            continue
        # A shrunk model is made from transformers' own defaults, and saved as that release spells it.
        stacks = manifest.stacks if manifest.plan.models[model].shrink else []
        releases = sorted({stack.versions.get("transformers", "") for stack in stacks})
        for request in workload.inputs(manifest.baseline.name, model, task, source=None)[:1]:
            yield digest([request.spec, maker, releases]), run.path / request.spec["folder"]


def _copy(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for path in (*input_files(source), source / FACTS_FILE):
        with atomic_replace(target / path.name) as partial:
            shutil.copyfile(path, partial)
