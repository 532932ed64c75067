"""Reuses references, and a baseline's cells, from earlier runs. They are copied in, so a run folder stands alone."""

from __future__ import annotations

import functools
import json
import logging
import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.record import digest
from runner.config.secrets import mask_secrets
from runner.formatting import count
from runner.protocol.files import write_atomically
from runner.scheduler import run_setup, worker_source
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.task_requests import TaskRequest
from runner.stacks import cache
from runner.store.attempt import Attempt, Evidence
from runner.store.collect import read_attempt
from runner.store.folder import ATTEMPT_SPEC_FILE, AttemptSpec
from runner.store.manifest import Stack

_KIND = "results"
_ATTEMPT = "attempts/stack/task/1"  # within an entry, laid out as in a run
_LARGEST_LOG = 1 << 20
_log = logging.getLogger(__name__)


class ResultCache:
    """Moves finished attempts between one run and the cache."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._run = dispatcher.run
        self._manifest = dispatcher.manifest
        self._settings = dispatcher.settings
        self._cells = {cell.id: cell for cell in self._manifest.plan.cells}
        self._worker = worker_source.version()

    def restore(self, requests: list[TaskRequest], evidence: Evidence) -> bool:
        """Copies in each task that has no attempt yet and is in the cache. Says whether there were any."""
        restored = 0
        for request in requests:
            if evidence.of(request.stack, request.task):
                continue
            key = self._key(request.stack, request.task, request.spec, request.ranks, evidence)
            entry = cache.find(_KIND, key) if key else None
            if entry and read_attempt(entry / _ATTEMPT).status == "ok":
                self._copy_in(entry / _ATTEMPT, request)
                restored += 1
        if restored:
            _log.info(f"Reusing {count(restored, 'result')} of earlier runs; cache=false would run them again")
        return bool(restored)

    def keep(self, evidence: Evidence, wrong: Collection[str] = ()) -> None:
        """Caches each task that finished at once, unless it is among the `wrong`, which may have been so by chance."""
        for (stack, task), attempts in evidence.attempts.items():
            ended = [attempt for attempt in attempts if attempt.status != "lost"]
            if task in wrong or len(ended) != 1 or not _is_fit_to_reuse(ended[0], evidence):
                continue
            folder = self._run.path / ended[0].folder
            attempt_spec = AttemptSpec.read(folder)
            has_the_usual_isolation = attempt_spec.cold == (self._manifest.isolation == "spawn")
            key = self._key(stack, task, attempt_spec.spec, attempt_spec.ranks, evidence)
            if key and has_the_usual_isolation:
                cache.ensure(_KIND, key, functools.partial(self._copy_out, folder, attempt_spec))

    def _key(self, name: str, task: str, spec: dict[str, Any], ranks: list[int], evidence: Evidence) -> str | None:
        """A digest of all that the result depends on. None for a task that is never cached."""
        stack = next(stack for stack in self._manifest.stacks if stack.name == name)
        stack_facts = evidence.stack_facts(name)
        inputs = [evidence.inputs.get(spec.get(key, ""), {}).get("digest") for key in ("weights", "batches")]
        if self._must_run_afresh(stack, task, spec) or "hardware" not in stack_facts or None in inputs:
            return None
        variables = mask_secrets(run_setup.site_env(self._settings))
        software = [self._worker, stack.lock.model_dump(), stack.image, stack.env, variables]
        site = [
            [stack_facts[key] for key in ("hardware", "libraries", "switches")],
            self._settings.launcher.name,
            self._manifest.isolation,
            self._manifest.plan.device,
            self._manifest.plan.ranks_per_gpu,
            self._settings.site.model_dump(
                include={"containers": {"options"}, "k8s": {"resources", "container_patch"}}
            ),
        ]
        return digest([software, site, task, spec, ranks, inputs])

    def _must_run_afresh(self, stack: Stack, task: str, spec: dict[str, Any]) -> bool:
        if not self._settings.cache or any(map(spec.get, ("timed_steps", "traced_steps", "old_settings"))):
            return True
        cell = self._cells.get(task)
        if cell and stack in self._manifest.candidates:  # it is what is being judged
            return True
        if cell and cell.nodes > 1 and self._manifest.plan.on_gpus:  # the network may have changed
            return True
        # No digest covers the source that an editable install, PYTHONPATH or a mount brings in.
        is_the_users_environment = bool(stack.lock.base) and not stack.image
        sets_pythonpath = "PYTHONPATH" in stack.env or "PYTHONPATH" in self._settings.site.env
        return is_the_users_environment or sets_pythonpath or bool(self._settings.site.containers.mounts)

    def _copy_out(self, folder: Path, attempt_spec: AttemptSpec, kept: Path) -> None:
        shutil.copytree(folder, kept / _ATTEMPT, ignore=_large_logs)
        noted = replace(attempt_spec, job="", reused_from=self._manifest.started)
        write_atomically(kept / _ATTEMPT / ATTEMPT_SPEC_FILE, json.dumps(asdict(noted), indent=1))

    def _copy_in(self, kept: Path, request: TaskRequest) -> None:
        """task.json is written first, so a copy that is broken off is a lost attempt like any other."""
        folder = self._run.new_attempt(request.stack, request.task, replace(AttemptSpec.read(kept), note=request.note))
        shutil.copytree(
            kept, self._run.path / folder, ignore=shutil.ignore_patterns(ATTEMPT_SPEC_FILE), dirs_exist_ok=True
        )


def _is_fit_to_reuse(attempt: Attempt, evidence: Evidence) -> bool:
    hardware = {facts["hardware"] for facts in attempt.rank_facts}
    return (
        attempt.status == "ok"
        and not attempt.reused_from
        and not attempt.failed_probes
        and hardware == {evidence.stack_facts(attempt.stack).get("hardware")}
        and all(np.isfinite(trace.values).all() for trace in attempt.traces.values())
    )


def _large_logs(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".log") and Path(folder, name).stat().st_size > _LARGEST_LOG]
