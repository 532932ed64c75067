"""Each kind of task, as an order for the worker."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from runner.formatting import slug
from runner.judge import timed_runs
from runner.judge.references import WIDER_REPEAT, ReferenceKey
from runner.plan import axes
from runner.plan.cell_config import builtin
from runner.plan.cells import Cell, Plan
from runner.protocol.messages import TaskKind
from runner.protocol.task_specs import PHASED_STEPS, BatchesSpec, CommandSpec, TrainingSpec, WeightsSpec
from runner.store.attempt import STACK_CHECK, Attempt, Evidence
from runner.store.folder import weights_folder as weights_folder
from runner.store.manifest import Manifest

DOCUMENTS = "inputs/documents.json"
COMMAND_FILES, COMMAND_CONFIG = "inputs/command", "inputs/command-config"
UNBUILT = "an op that it needs is not built"
_AXES_OF_THE_WORKER = [field.name for field in fields(TrainingSpec) if field.name in axes.AXES.keys() - {"ds_config"}]
# SGD's steps follow the gradient's size, where Adam's do not. Unclipped, the first factor would make training unstable.
_SGD_LR_FACTOR = {"active": 30, "inactive": 5}
_LONGEST_EAGER = 1024  # beyond this, the attention matrix alone could exhaust a device


@dataclass(frozen=True)
class TaskRequest:
    stack: str
    task: str
    kind: TaskKind
    spec: dict[str, Any]
    nodes: int = 1
    ranks_per_node: tuple[int, ...] = (1,)  # in each phase
    cold: bool = False
    note: str = ""
    ops: tuple[str, ...] = ()  # the folders that mark its compiled ops as built
    pair: int = 0  # above 0 for a timed run
    confirms: bool = False


def batches_folder(planned: Cell) -> str:
    return f"inputs/batches.{slug(planned.model)}.{_layout(planned)}"


def stack_check(stack: str) -> TaskRequest:
    return TaskRequest(stack, STACK_CHECK, "survey", {})


def doctor(stack: str, nodes: int, procs_per_node: int) -> TaskRequest:
    return TaskRequest(stack, "doctor", "doctor", {}, nodes, (procs_per_node,))


def op(stack: str, builder: str) -> TaskRequest:
    return TaskRequest(stack, f"op.{builder}", "ops", {"builder": builder, "folder": f"inputs/op.{stack}.{builder}"})


def inputs(stack: str, manifest: Manifest, name: str) -> list[TaskRequest]:
    """The weights first, since the batches can need their tokenizer."""
    plan, model = manifest.plan, manifest.plan.models[name]
    cells = [one for one in (*plan.runnable(), *plan.controls.values()) if one.model == name]
    rows = max(one.global_batch for one in cells)
    weights = WeightsSpec(
        weights_folder(name), model.config, plan.seed, model.pretrain_steps, manifest.sources.get(name)
    )
    weights = replace(weights, for_a_command=plan.command is not None)
    made = [TaskRequest(stack, weights.folder.removeprefix("inputs/"), "weights", asdict(weights))]
    if plan.command:
        return made * ("model" in plan.command.uses)
    for folder, layout in {batches_folder(one): _layout(one) for one in cells}.items():
        sizes = (plan.seq_len, plan.steps * rows, rows)
        batches = BatchesSpec(folder, weights.folder, plan.seed, *sizes, layout, DOCUMENTS if plan.data else None)
        made.append(TaskRequest(stack, folder.removeprefix("inputs/"), "batches", asdict(batches)))
    return made


def cell(stack: str, plan: Plan, planned: Cell, evidence: Evidence) -> TaskRequest:
    planned = plan.on(stack, planned)
    if plan.command:
        return command(stack, planned.id, plan, planned)
    ranks = [planned.procs_per_node]
    if planned.scenario.second_phase:
        resumes_on = (
            planned.procs_per_node // 2 if planned.axes["resume_from"] == "universal" else planned.procs_per_node
        )
        ranks.append(resumes_on if planned.axes["scenario"] == "resume" else 1)
    ops = [op(stack, builder) for builder in builtin.compiled_ops(planned.axes, planned.ds_config)]
    builds = [evidence.of(stack, one.task)[-1] for one in ops if evidence.of(stack, one.task)]
    unbuilt = next((_why_unbuilt(build) for build in builds if build.status not in ("ok", "lost")), "")
    awaited = () if unbuilt else tuple(one.spec["folder"] for one in ops)
    spec = _training(plan, planned, unbuilt_op=unbuilt)
    return TaskRequest(stack, planned.id, "training", spec, planned.nodes, tuple(ranks), ops=awaited)


def timed(stack: str, plan: Plan, planned: Cell, number: int) -> TaskRequest:
    assert plan.timed is not None
    planned, scenario = plan.on(stack, planned), planned.scenario.timed_as
    spec = _training(
        plan,
        planned,
        scenario=scenario,
        resume_from="step",
        steps=plan.timed.warm_up + plan.timed.steps + PHASED_STEPS,
        timed_steps=plan.timed.steps,
        message_bytes=plan.timed.message_bytes if scenario == "network" else [],
        probes=False,
    )
    name = timed_runs.task(planned.id, number)
    return TaskRequest(stack, name, "training", spec, planned.nodes, (planned.procs_per_node,), pair=number)


def reference(stack: str, plan: Plan, target: ReferenceKey, repeat: int, note: str) -> TaskRequest:
    """Repeat 0 is the reference itself. The others round differently, and are otherwise the same."""
    control = plan.on(stack, plan.controls[target.reference_group])
    if plan.command:
        own = plan.own_controls().get(target.reference_group) if repeat == 0 else None
        return command(stack, own or target.task(repeat), plan, control)
    if target.kind == "control":
        spec = _training(plan, control, row_order=repeat)
        kernels = {
            member.axes["attention"] for member in plan.runnable() if member.reference_group == target.reference_group
        }
        if repeat == 1 and "eager" in kernels:  # which rounds the scores, where the fused kernels do not
            spec["attention"] = "eager"
        if repeat == WIDER_REPEAT:  # in fp32, since no reordering changes how the first forward pass rounds
            full = control.ds_config and control.ds_config | {half: {"enabled": False} for half in ("bf16", "fp16")}
            spec |= {"precision": "fp32", "autocast": False, "ds_config": full}
            if spec["attention"] == "flash":  # which has no fp32
                spec["attention"] = "sdpa"
        return TaskRequest(
            stack, target.task(repeat), "training", spec, control.nodes, (control.procs_per_node,), note=note
        )

    sizes = [member.micro_batch for member in plan.runnable() if member.reference_group == target.reference_group]
    largest, smallest = max(sizes), min(sizes)
    sizes_by_repeat = {
        2: smallest,
        3: _largest_divisor(control.global_batch, smallest - 1),
        WIDER_REPEAT: _largest_divisor(control.global_batch, largest // 2),  # its activations are twice the size
    }
    spec = _training(
        plan,
        control,
        driver="reference",
        ds_config=None,
        parallel="none",
        checkpointing="none",
        attention="eager" if plan.seq_len <= _LONGEST_EAGER else "sdpa",
        micro_batch=sizes_by_repeat.get(repeat, largest),
        row_order=repeat,
        wider=repeat == WIDER_REPEAT,
        skipped_steps=list(target.skipped_steps),
    )
    return TaskRequest(stack, target.task(repeat), "training", spec)


def command(stack: str, task: str, plan: Plan, planned: Cell) -> TaskRequest:
    """In three phases: prepare, run, and read the metrics."""
    job, precision = plan.command, planned.axes["precision"]
    assert job is not None
    values = planned.axes | planned.model_dump(include={"micro_batch", "global_batch", "max_grad_norm"})
    values |= plan.model_dump(include={"steps", "seed", "seq_len"}) | {"procs_per_node": planned.procs_per_node}
    values |= {half: str(precision == half).lower() for half in ("bf16", "fp16")}
    spec = CommandSpec(
        **job.model_dump(include={"run", "per", "prepare", "metrics", "pattern"}),
        folder=COMMAND_FILES if job.files else job.folder,
        config=f"{COMMAND_CONFIG}/{Path(job.config).name}" if job.config else None,
        ds_config=planned.ds_config or {},
        values={name: str(value) for name, value in values.items()},
        precision=str(precision) if "precision" in planned.relevant_axes else "unknown",
    )
    weights = {"weights": weights_folder(planned.model)} if "model" in job.uses else {}
    return TaskRequest(stack, task, "command", asdict(spec) | weights, planned.nodes, (1, planned.procs_per_node, 1))


def _training(plan: Plan, planned: Cell, **changes: Any) -> dict[str, Any]:
    factor = _SGD_LR_FACTOR[str(planned.axes["clipping"])] if planned.axes["optimizer"] == "sgd" else 1
    given = {
        **plan.recipe.model_dump(),
        **{name: planned.axes[name] for name in _AXES_OF_THE_WORKER},
        **planned.model_dump(
            include={"global_batch", "micro_batch", "max_grad_norm", "autocast", "ds_config", "follows"}
        ),
        "lr": plan.recipe.lr or factor * plan.models[planned.model].lr,
        "weights": weights_folder(planned.model),
        "batches": batches_folder(planned),
        "steps": plan.steps,
        "seed": plan.seed,
    }
    return asdict(TrainingSpec(**given | changes))


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, max(1, limit) + 1) if number % size == 0)


def _layout(planned: Cell) -> str:
    return str(planned.axes["rows"]) if planned.scenario.trains else "even"


def _why_unbuilt(build: Attempt) -> str:
    if build.status == "unsupported":
        return f"{UNBUILT}: {build.summary}"
    return f"{UNBUILT}: DeepSpeed's {build.task.removeprefix('op.')} does not compile here (see {build.folder})"
