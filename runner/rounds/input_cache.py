"""Keeps a built-in model's trained weights between runs. They are copied, so that a run folder stands alone."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

from runner.plan.record import digest
from runner.rounds import orders, worker_source
from runner.stacks import cache
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest
from runner.worker.protocol import FACTS_FILE


def restore(run: RunFolder, manifest: Manifest) -> None:
    for key, folder in _weights(run, manifest):
        if not (folder / FACTS_FILE).exists() and (kept := cache.find("weights", key)):
            _copy(kept, folder)


def keep(run: RunFolder, manifest: Manifest) -> None:
    for key, folder in _weights(run, manifest):
        if (folder / FACTS_FILE).exists():
            cache.ensure("weights", key, functools.partial(_copy, folder))


def _weights(run: RunFolder, manifest: Manifest) -> Iterator[tuple[str, Path]]:
    maker = worker_source.version("inputs")
    for model in {cell.model for cell in manifest.plan.runnable()} - set(manifest.sources):
        for order in orders.inputs(manifest.baseline.name, manifest, model)[:1]:
            yield digest([order.spec, maker]), run.path / order.spec["folder"]


def _copy(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(FACTS_FILE, ".*"), dirs_exist_ok=True)
    shutil.copy(source / FACTS_FILE, target)
