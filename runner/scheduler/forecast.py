"""A run's jobs before its groundwork is done: for `plan`, for checking a cluster early, and for `--detach`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from runner.config.site import Site
from runner.launch.jobs import Job
from runner.plan import sizes
from runner.plan.request import Request
from runner.scheduler import pending, run_setup, task_requests
from runner.scheduler.dispatch import Dispatcher
from runner.stacks.environment import Environment
from runner.stacks.images.runtimes import Container
from runner.store.attempt import STACK_CHECK, Attempt, Evidence
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest, Stack

_ASSUMED_GPU_GIB = 40


def evidence(manifest: Manifest, known: Evidence, site: Site) -> Evidence:
    """With estimates in place of what the groundwork has yet to find."""
    if manifest.plan.device == "cuda":
        memory = (site.gpu_memory_gb or _ASSUMED_GPU_GIB) * sizes.GIB
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    stack_facts_of_all = {
        (stack.name, STACK_CHECK): [Attempt(stack.name, STACK_CHECK, 0, "ok", facts={"memory_bytes": memory})]
        for stack in manifest.stacks
        if not known.stack_facts(stack.name)
    }
    weights = {
        task_requests.weights_folder(name): {"parameters": sizes.parameters(model, manifest.sources.get(name)) or 0}
        for name, model in manifest.plan.models.items()
    }
    return replace(known, attempts=known.attempts | stack_facts_of_all, inputs=weights | known.inputs)


def draft(request: Request, run: RunFolder, containers: Mapping[str, Container | None]) -> Dispatcher:
    """For a run whose stacks are not built, so that placeholders stand for them."""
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


def jobs(dispatcher: Dispatcher, limit_s: float | None) -> list[tuple[Job, list[str]]]:
    """Those of a first verdict, each with its tasks."""
    manifest, nothing = dispatcher.manifest, Evidence({})
    foreseen = evidence(manifest, nothing, dispatcher.settings.site)
    found: list[tuple[Job, list[str]]] = []
    timings = pending.first_timings(manifest, nothing, dispatcher.settings.timing.repeats)
    for wanted_now in (
        pending.setup_tasks(manifest, nothing, nothing),
        pending.measurements(manifest, foreseen),
        timings,
    ):
        after = [job.name for job, _ in found]
        for packed in dispatcher.pack(wanted_now, foreseen, limit_s):
            tasks = list(dict.fromkeys(order.task for job_step in packed.job_steps for order in job_step))
            found.append((dispatcher.describe(packed, str(len(found) + 1), after), tasks))
    return found
