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
from runner.config.secrets import public
from runner.formatting import count
from runner.protocol.files import write_atomically
from runner.scheduler import run_setup, worker_source
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.task_requests import TaskRequest
from runner.stacks import cache
from runner.store.attempt import Evidence
from runner.store.collect import read_attempt
from runner.store.folder import ATTEMPT_SPEC_FILE, AttemptSpec

_KIND = "results"
_ATTEMPT = "attempts/stack/task/1"  # within an entry, laid out as in a run
_LARGEST_LOG = 1 << 20
_log = logging.getLogger(__name__)


class ResultCache:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._run, self._manifest, self._settings = dispatcher.run, dispatcher.manifest, dispatcher.settings
        self._cells = {cell.id for cell in self._manifest.plan.cells}
        self._between_nodes = {cell.id for cell in self._manifest.plan.cells if cell.nodes > 1}
        self._worker = worker_source.version()

    def restore(self, orders: list[TaskRequest], evidence: Evidence) -> bool:
        """Whether any of them had been run before."""
        restored = 0
        for order in (order for order in orders if not evidence.of(order.stack, order.task)):
            ranks = [order.nodes * one for one in order.ranks_per_node]
            key = self._key(order.stack, order.task, order.spec, ranks, evidence)
            if key and (kept := cache.find(_KIND, key)) and read_attempt(kept / _ATTEMPT).status == "ok":
                self._copy_in(kept / _ATTEMPT, order)
                restored += 1
        if restored:
            _log.info(f"Reusing {count(restored, 'result')} of earlier runs; cache=false would run them again")
        return bool(restored)

    def keep(self, evidence: Evidence, wrong: Collection[str] = ()) -> None:
        """Only a task that ran through once, and rightly. What went wrong may have done so by chance."""
        for (stack, task), attempts in evidence.attempts.items():
            first, *others = [one for one in attempts if one.status != "lost"] or [attempts[0]]
            hardware = {facts["hardware"] for facts in first.rank_facts}
            if (
                first.status != "ok"
                or others
                or first.reused_from
                or hardware != {evidence.stack_facts(stack).get("hardware")}
            ):
                continue
            if (
                task in wrong
                or first.failed_probes
                or not all(np.isfinite(one.values).all() for one in first.traces.values())
            ):
                continue
            folder = self._run.path / first.folder
            attempt_spec = AttemptSpec.read(folder)
            usual = attempt_spec.cold == (self._manifest.isolation == "spawn")
            if usual and (key := self._key(stack, task, attempt_spec.spec, attempt_spec.ranks, evidence)):
                cache.ensure(_KIND, key, functools.partial(self._copy_out, folder, attempt_spec))

    def _key(self, name: str, task: str, spec: dict[str, Any], ranks: list[int], evidence: Evidence) -> str | None:
        """All that the result depends on. None for what must be run afresh: timings, and the cells being judged."""
        stack = next(stack for stack in self._manifest.stacks if stack.name == name)
        stack_facts, inputs = (
            evidence.stack_facts(name),
            [evidence.inputs.get(spec.get(key, "")) for key in ("weights", "batches")],
        )
        variables = run_setup.site_env(self._settings)
        judged = task in self._cells and stack in self._manifest.candidates
        # No digest covers the source that an editable install or PYTHONPATH brings in.
        may_be_edited = (stack.lock.base and not stack.image) or "PYTHONPATH" in variables | stack.env
        may_be_edited = may_be_edited or bool(self._settings.site.containers.mounts)
        # Today's network is not the one that an earlier run met.
        networked = self._manifest.plan.device == "cuda" and task in self._between_nodes
        if not self._settings.cache or networked or spec.get("timed_steps") or judged or may_be_edited:
            return None
        if "hardware" not in stack_facts or not all(facts and "digest" in facts for facts in inputs):
            return None
        software = [self._worker, stack.lock.model_dump(), stack.image, stack.env, public(variables)]
        site = [stack_facts[key] for key in ("hardware", "libraries", "switches")]
        site += [self._settings.launcher.name, self._manifest.isolation, self._manifest.plan.device]
        site += [self._manifest.plan.ranks_per_gpu]
        site += [
            self._settings.site.model_dump(include={"containers": {"options"}, "k8s": {"resources", "container_patch"}})
        ]
        return digest([software, site, task, spec, ranks, [facts["digest"] for facts in inputs if facts]])

    def _copy_out(self, folder: Path, attempt_spec: AttemptSpec, kept: Path) -> None:
        shutil.copytree(folder, kept / _ATTEMPT, ignore=_large_logs)
        noted = replace(attempt_spec, job="", reused_from=self._manifest.started)
        write_atomically(kept / _ATTEMPT / ATTEMPT_SPEC_FILE, json.dumps(asdict(noted), indent=1))

    def _copy_in(self, kept: Path, order: TaskRequest) -> None:
        """The ticket comes first, so a copy that is broken off is a lost attempt like any other."""
        folder = self._run.new_attempt(order.stack, order.task, replace(AttemptSpec.read(kept), note=order.note))
        shutil.copytree(
            kept, self._run.path / folder, ignore=shutil.ignore_patterns(ATTEMPT_SPEC_FILE), dirs_exist_ok=True
        )


def _large_logs(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".log") and Path(folder, name).stat().st_size > _LARGEST_LOG]
