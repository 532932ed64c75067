"""Builds the request for each kind of task."""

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
from runner.store.folder import weights_folder
from runner.store.manifest import Manifest

DOCUMENTS = "inputs/documents.json"
COMMAND_FILES = "inputs/command"
COMMAND_CONFIG = "inputs/command-config"
UNBUILT = "an op that it needs is not built"
_AXES_OF_THE_WORKER = [field.name for field in fields(TrainingSpec) if field.name in axes.AXES.keys() - {"ds_config"}]
# SGD's steps follow the gradient's size, where Adam's do not. Unclipped, the first factor would make training unstable.
_SGD_LR_FACTOR = {"active": 30, "inactive": 5}
_LONGEST_EAGER = 1024  # beyond this, the attention matrix alone could exhaust a device


@dataclass(frozen=True)
class TaskRequest:
    """A task that the run needs an attempt at, before it is packed into a job."""

    stack: str
    task: str  # its name, which for a cell is the cell's id
    kind: TaskKind
    spec: dict[str, Any]  # the fields of that kind's class in protocol/task_specs.py
    nodes: int = 1
    ranks_per_node: tuple[int, ...] = (1,)  # in each phase
    cold: bool = False  # its ranks must be spawned, not forked
    note: str = ""  # shown in the report
    ops: tuple[str, ...] = ()  # the folders that mark its compiled ops as built
    pair: int = 0  # for a timed run, the number of its pair, from 1
    confirms: bool = False  # it repeats an attempt that went wrong

    @property
    def ranks(self) -> list[int]:
        """Over all nodes, in each phase."""
        return [self.nodes * count for count in self.ranks_per_node]

    @property
    def trains(self) -> bool:
        """Whether it is a cell, a reference or a timed run, as opposed to setup."""
        return self.kind in ("training", "command")

    def parameters(self, evidence: Evidence) -> int:
        """The size of its model, or 0 where it has none or that is not known yet."""
        return int(evidence.inputs.get(self.spec.get("weights", ""), {}).get("parameters", 0))


def batches_folder(planned: Cell) -> str:
    """Where a cell's token rows are, within the run folder."""
    return f"inputs/batches.{slug(planned.model)}.{_layout(planned)}"


def stack_check(stack: str) -> TaskRequest:
    """Checks that a stack imports and finds its device, and records what it runs on."""
    return TaskRequest(stack, STACK_CHECK, "survey", {})


def doctor(stack: str, nodes: int, procs_per_node: int) -> TaskRequest:
    """Checks a site with one all-reduce on that many ranks."""
    return TaskRequest(stack, "doctor", "doctor", {}, nodes, (procs_per_node,))


def op(stack: str, builder: str) -> TaskRequest:
    """Compiles one of DeepSpeed's ops, by the name of its builder."""
    return TaskRequest(stack, f"op.{builder}", "ops", {"builder": builder, "folder": f"inputs/op.{stack}.{builder}"})


def inputs(stack: str, manifest: Manifest, name: str) -> list[TaskRequest]:
    """Makes a model's weights, and then its batches, which can need the weights' tokenizer."""
    plan = manifest.plan
    model = plan.models[name]
    cells = [member for member in (*plan.runnable(), *plan.controls.values()) if member.model == name]
    rows = max(member.global_batch for member in cells)
    weights = WeightsSpec(
        weights_folder(name), model.config, plan.seed, model.pretrain_steps, manifest.sources.get(name)
    )
    weights = replace(weights, for_a_command=plan.command is not None)
    requests = [TaskRequest(stack, weights.folder.removeprefix("inputs/"), "weights", asdict(weights))]
    if plan.command:
        return requests if "model" in plan.command.uses else []
    for folder, layout in {batches_folder(member): _layout(member) for member in cells}.items():
        sizes = (plan.seq_len, plan.steps * rows, rows)
        batches = BatchesSpec(folder, weights.folder, plan.seed, *sizes, layout, DOCUMENTS if plan.data else None)
        requests.append(TaskRequest(stack, folder.removeprefix("inputs/"), "batches", asdict(batches)))
    return requests


def cell(stack: str, plan: Plan, planned: Cell, evidence: Evidence) -> TaskRequest:
    """Runs a cell. If an op that it needs failed to compile, it ends at once as unsupported."""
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
    builds = [evidence.of(stack, request.task)[-1] for request in ops if evidence.of(stack, request.task)]
    unbuilt = next((_why_unbuilt(build) for build in builds if build.status not in ("ok", "lost")), "")
    awaited = () if unbuilt else tuple(request.spec["folder"] for request in ops)
    spec = _training(plan, planned, unbuilt_op=unbuilt)
    return TaskRequest(stack, planned.id, "training", spec, planned.nodes, tuple(ranks), ops=awaited)


def timed(stack: str, plan: Plan, planned: Cell, number: int) -> TaskRequest:
    """Times a cell's steps, as its part of the pair with that number."""
    assert plan.timed is not None
    scenario = planned.scenario.timed_as
    planned = plan.on(stack, planned)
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


def reference(stack: str, plan: Plan, key: ReferenceKey, repeat: int, note: str) -> TaskRequest:
    """A reference if `repeat` is 0, or else one of its repeats, which round differently and are otherwise the same."""
    control = plan.on(stack, plan.controls[key.reference_group])
    if plan.command:
        as_a_cell = plan.own_controls().get(key.reference_group) if repeat == 0 else None
        return command(stack, as_a_cell or key.task(repeat), plan, control)
    members = [member for member in plan.runnable() if member.reference_group == key.reference_group]
    if key.kind == "control":
        spec = _control_spec(plan, control, members, repeat)
        return TaskRequest(
            stack, key.task(repeat), "training", spec, control.nodes, (control.procs_per_node,), note=note
        )
    return TaskRequest(stack, key.task(repeat), "training", _one_process_spec(plan, control, members, key, repeat))


def _control_spec(plan: Plan, control: Cell, members: list[Cell], repeat: int) -> dict[str, Any]:
    spec = _training(plan, control, row_order=repeat)
    if repeat == 1 and any(member.axes["attention"] == "eager" for member in members):
        spec["attention"] = "eager"  # which rounds the scores, where the fused kernels do not
    if repeat == WIDER_REPEAT:  # in fp32, since no reordering changes how the first forward pass rounds
        spec |= {"precision": "fp32", "autocast": False}
        if control.ds_config:
            spec["ds_config"] = control.ds_config | {half: {"enabled": False} for half in ("bf16", "fp16")}
        if spec["attention"] == "flash":  # which has no fp32
            spec["attention"] = "sdpa"
    return spec


def _one_process_spec(plan: Plan, control: Cell, members: list[Cell], key: ReferenceKey, repeat: int) -> dict[str, Any]:
    largest = max(member.micro_batch for member in members)
    smallest = min(member.micro_batch for member in members)
    micro_batch_of_repeat = {
        2: smallest,
        3: _largest_divisor(control.global_batch, smallest - 1),
        WIDER_REPEAT: _largest_divisor(control.global_batch, largest // 2),  # its activations are twice the size
    }
    return _training(
        plan,
        control,
        driver="reference",
        ds_config=None,
        parallel="none",
        checkpointing="none",
        attention="eager" if plan.seq_len <= _LONGEST_EAGER else "sdpa",
        micro_batch=micro_batch_of_repeat.get(repeat, largest),
        row_order=repeat,
        wider=repeat == WIDER_REPEAT,
        skipped_steps=list(key.skipped_steps),
    )


def command(stack: str, task: str, plan: Plan, planned: Cell) -> TaskRequest:
    """Runs the user's command for a cell, in three phases: prepare, run, and read the metrics."""
    job = plan.command
    precision = planned.axes["precision"]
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
    values = {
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
    return asdict(TrainingSpec(**values | changes))


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, max(1, limit) + 1) if number % size == 0)


def _layout(planned: Cell) -> str:
    return str(planned.axes["rows"]) if planned.scenario.trains else "even"


def _why_unbuilt(build: Attempt) -> str:
    if build.status == "unsupported":
        return f"{UNBUILT}: {build.summary}"
    return f"{UNBUILT}: DeepSpeed's {build.task.removeprefix('op.')} does not compile here (see {build.folder})"
