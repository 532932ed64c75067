"""Predicts a run's jobs before its setup is done: for `plan`, for checking a cluster early, and for `--detach`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from runner.config.site import Site
from runner.launch.jobs import Job
from runner.plan import sizes
from runner.plan.request import RunRequest
from runner.scheduler import pending, run_setup, timing
from runner.scheduler.dispatch import Dispatcher
from runner.stacks.environment import Environment
from runner.stacks.images.runtimes import Container
from runner.store.attempt import STACK_CHECK, Attempt, Evidence
from runner.store.folder import RunFolder, weights_folder
from runner.store.manifest import Manifest, Stack

_ASSUMED_GPU_GIB = 40


def host_memory_bytes() -> int:
    """All that this machine has."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def evidence(manifest: Manifest, known: Evidence, site: Site) -> Evidence:
    """The evidence, with estimates in place of what the setup has yet to find."""
    gpu_memory = (site.gpu_memory_gb or _ASSUMED_GPU_GIB) * sizes.GIB
    memory = gpu_memory if manifest.plan.on_gpus else host_memory_bytes()
    facts = {"memory_bytes": memory, "host_memory_bytes": host_memory_bytes()}
    stack_checks = {
        (stack.name, STACK_CHECK): [Attempt(stack.name, STACK_CHECK, 0, "ok", facts=facts)]
        for stack in manifest.stacks
        if not known.stack_facts(stack.name)
    }
    models = manifest.plan.models
    weights = {
        weights_folder(name, task): {"parameters": sizes.parameter_count(models[name], manifest.sources.get(name)) or 0}
        for name, task in manifest.plan.models_and_tasks()
    }
    return replace(known, attempts=known.attempts | stack_checks, inputs=weights | known.inputs)


def draft(request: RunRequest, run: RunFolder, containers: Mapping[str, Container | None]) -> Dispatcher:
    """A dispatcher for a run whose stacks are not built. Placeholders stand for them."""
    stacks = [Stack.unknown(side.name, side.label) for side in request.sides]
    sources = {name: model.source for name, model in request.plan.models.items() if model.source}
    manifest = run_setup.describe(request, {}, stacks, sources)
    environments = {
        side.name: Environment(
            Path(f"PYTHON_OF_{side.name.upper()}"), request.sides[0].env | side.env, containers.get(side.name)
        )
        for side in request.sides
    }
    return Dispatcher(run, manifest, environments, request.settings)


def jobs(dispatcher: Dispatcher, limit_s: float | None, overlaps_steps: bool = True) -> list[tuple[Job, list[str]]]:
    """The jobs that a first verdict needs, each with the names of its tasks."""
    manifest = dispatcher.manifest
    nothing = Evidence({})
    estimated = evidence(manifest, nothing, dispatcher.settings.site)
    rounds = (
        pending.setup_tasks(manifest, nothing, nothing),
        pending.measurements(manifest, estimated),
        timing.first(manifest, estimated, dispatcher.settings.timing.repeats),
    )
    planned: list[tuple[Job, list[str]]] = []
    for task_requests in rounds:
        earlier_jobs = [job.name for job, _ in planned]
        for job_plan in dispatcher.pack(task_requests, estimated, limit_s, overlaps_steps):
            tasks = dict.fromkeys(task_request.task for job_step in job_plan.job_steps for task_request in job_step)
            planned.append((dispatcher.describe(job_plan, str(len(planned) + 1), earlier_jobs), list(tasks)))
    return planned
