"""The `plan` verb."""

from __future__ import annotations

import argparse
import shlex

from rich.table import Table
from rich.text import Text

from runner.cli import run_options
from runner.cli.console import say, show
from runner.formatting import count, listing
from runner.launch.interface import Launcher
from runner.launch.jobs import Job
from runner.launch.local import gpus
from runner.plan import packages, sizes
from runner.plan.axes import SHRUNK
from runner.plan.cells import Plan
from runner.plan.request import RunRequest
from runner.scheduler import forecast
from runner.stacks.specs import StackSpec
from runner.store.folder import RunFolder

_CELLS_NAMED = 5


def main(options: argparse.Namespace) -> int:
    """Prints the cells, the skipped combinations and the jobs of a run."""
    request = run_options.read(options)
    plan = request.plan
    launcher = run_options.launcher(request.settings)
    warn_of_gaps(request)
    warn_of_memory(request)
    if options.json:
        print(plan.model_dump_json(include={"cells", "skipped", "coverage", "warnings"}, indent=1))
        return 0
    jobs = forecast_jobs(request, run_options.stacks(request), run_options.folder(request.settings), launcher)
    if options.scripts:
        for (job, _), script in zip(jobs, launcher.scripts([job for job, _ in jobs]), strict=True):
            print(f"##### Job {job.name}\n{script}\n")
        return 0

    show(summary(request))
    if plan.runnable():
        show("")
        show(_cells(plan))
    left_out = {skip.id: skip.reason for skip in plan.skipped}
    left_out |= {cell.id: cell.cannot_run for cell in plan.cells if cell.cannot_run}
    if left_out:
        show("\nSkipped:\n" + "\n".join(f"  {name}: {reason}" for name, reason in left_out.items()))
    if plan.runnable():
        show(f"\nJobs, for {listing(side.label for side in request.sides)}:")
        show(_jobs(plan, jobs))
        hours = sum(job.nodes * job.seconds for job, _ in jobs) / 3600
        gpu_hours = sum(job.nodes * job.procs_per_node * job.seconds for job, _ in jobs) / 3600
        on_gpus = f" ({gpu_hours:,.2f} GPU-hours)" if plan.on_gpus else ""
        roughly = f"Roughly {hours:,.2f} node-hours{on_gpus}, before any confirmation, retry or further timing."
        show("\n" + ("The times leave out your command's own, which is not known." if plan.command else roughly))
    return 0


def forecast_jobs(
    request: RunRequest, specs: list[StackSpec], run: RunFolder, launcher: Launcher
) -> list[tuple[Job, list[str]]]:
    """The jobs that a first verdict needs, each with the names of its tasks. Nothing is built."""
    images = run_options.images(request)
    containers = {
        spec.name: images.placeholder(spec.image, f"IMAGE_OF_{spec.name.upper()}") for spec in specs if spec.image
    }
    return forecast.jobs(forecast.draft(request, run, containers), launcher.time_limit_s(), launcher.overlaps_steps())


def summary(request: RunRequest) -> str:
    """A line or two on the size of the run."""
    plan = request.plan
    text = f"{count(len(plan.cells), 'cell')} on {count(len(request.sides), 'stack')}, on {plan.device}"
    text += f" ({len(plan.skipped)} skipped)" if plan.skipped else ""
    text += f"\n{plan.coverage}" if plan.coverage else ""
    fixed = request.settings.micro_batch or len(request.settings.ds_config) == 1
    if fixed and len({cell.global_batch for cell in plan.cells}) > 1 and not plan.command:
        text += "\nWith a fixed micro-batch, the global batch grows with a cell's ranks and accumulation."
    return text


def warn_of_gaps(request: RunRequest) -> None:
    """Warns of what is known to leave the run undecided, before any time is spent on it."""
    plan = request.plan
    gaps = plan.untestable()
    pinned = {name for side in request.sides[1:] or request.sides for name in side.pins}
    needing_a_cell = set() if plan.command else packages.may_change(request.sides) & pinned & packages.USAGE.keys()
    for name in sorted(needing_a_cell):
        usage = packages.USAGE[name]
        if plan.cells and not any(usage.holds(cell.axes) for cell in plan.runnable()):
            gaps[name] = usage.cure
    for name, reason in list(gaps.items())[:_CELLS_NAMED]:
        say(f"warning: no cell will test {name}, so the run cannot qualify without a waiver. {reason}")


def warn_of_memory(request: RunRequest) -> None:
    """Warns of cells whose model state alone cannot fit on the site, and offers their models shrunk."""
    plan = request.plan
    if plan.command:
        return
    too_large = _too_large_for_gpus(request) if plan.on_gpus else _too_large_for_this_machine(request)
    for name, problem in list(too_large.items())[:_CELLS_NAMED]:
        say(f"warning: {name} cannot fit: its weights, gradients and optimizer state take {problem}")
    if len(too_large) > _CELLS_NAMED:
        say(f"warning: neither can {len(too_large) - _CELLS_NAMED} more.")
    fitting = {cell.model for cell in plan.runnable() if cell.id not in too_large}
    for model in dict.fromkeys(cell.model for cell in plan.runnable() if cell.model not in fitting):
        override = shlex.quote(f"matrix.model={SHRUNK}{model}")
        say(
            f"warning: {model} is too large for this site. To qualify a small model of its architecture, use {override}"
        )


def _too_large_for_gpus(request: RunRequest) -> dict[str, str]:
    """By cell id, what it needs and what there is."""
    settings = request.settings
    available = settings.site.gpu_memory_gb or (gpus.memory_gib() if settings.launcher.name == "local" else None)
    if available is None:
        say("warning: whether the cells fit in GPU memory is not checked. Set site.gpu_memory_gb.")
        return {}
    needs = _least_gib(request.plan)
    if unsized := {cell.model for cell in request.plan.runnable() if cell.id not in needs}:
        say(f"warning: whether {listing(sorted(unsized))} fits is not checked. Set `parameters:` in a model file.")
    return {
        name: f"{need:,.0f} GiB of each GPU's {available:,.0f}. Use more nodes, a higher stage or offload."
        for name, need in needs.items()
        if need > available
    }


def _too_large_for_this_machine(request: RunRequest) -> dict[str, str]:
    """On the CPU, all ranks share this machine's memory, and offload saves none. That of a cluster is not known."""
    if request.settings.launcher.name != "local":
        return {}
    plan = request.plan
    available = forecast.host_memory_bytes() / sizes.GIB
    counts = {name: sizes.parameter_count(model) or 0 for name, model in plan.models.items()}
    problems = {}
    for cell in plan.runnable():
        not_offloaded = cell.model_copy(update={"axes": cell.axes | {"offload": "none"}})
        need = cell.ranks * sizes.min_device_bytes(not_offloaded, counts[cell.model]) / sizes.GIB
        if need > available:
            problems[cell.id] = f"{need:,.0f} GiB of this machine's {available:,.0f}."
    return problems


def _least_gib(plan: Plan) -> dict[str, float]:
    counts = {name: sizes.parameter_count(model) for name, model in plan.models.items()}
    return {
        cell.id: min(cell.ranks, plan.ranks_per_gpu) * sizes.min_device_bytes(cell, parameters) / sizes.GIB
        for cell in plan.runnable()
        if (parameters := counts[cell.model])
    }


def _cells(plan: Plan) -> Table:
    needs = _least_gib(plan) if plan.on_gpus else {}
    titles = ["cell", "nodes", "ranks", "global batch", "micro-batch", *(["least GiB a GPU"] if needs else [])]
    table = Table(*titles, box=None, pad_edge=False)
    for cell in plan.runnable():
        memory = [f"{needs[cell.id]:,.1f}"] if cell.id in needs else []
        table.add_row(Text(cell.id), *map(str, (cell.nodes, cell.ranks, cell.global_batch, cell.micro_batch)), *memory)
    return table


def _jobs(plan: Plan, jobs: list[tuple[Job, list[str]]]) -> Table:
    ids = {cell.id for cell in plan.cells}
    table = Table("job", "nodes x ranks", "minutes", "holds", box=None, pad_edge=False)
    for job, tasks in jobs:
        holds = _contents(job, tasks, ids)
        table.add_row(job.name, f"{job.nodes} x {job.procs_per_node}", f"{job.seconds / 60:,.0f}", holds)
    return table


def _contents(job: Job, tasks: list[str], cell_ids: set[str]) -> str:
    if job.timed:
        return f"{count(len(tasks), 'timed run')} on each stack"
    if not job.after:
        return "checks and inputs"
    cells = sum(task in cell_ids for task in tasks)
    numbers = {"cell": cells, "reference run": len(tasks) - cells}
    return listing(count(number, noun) for noun, number in numbers.items() if number)
