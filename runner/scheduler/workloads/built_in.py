"""The tasks of a run of our own training loops."""

from __future__ import annotations

from dataclasses import asdict, fields, replace
from typing import Any

from runner.judge import timed_runs
from runner.judge.references import FUSED_REPEAT, WIDER_REPEAT, ReferenceKey
from runner.plan import axes, options
from runner.plan.cell_config import builtin
from runner.plan.cells import Cell, Plan
from runner.protocol.drivers import ON_TRL
from runner.protocol.task_specs import BatchesSpec, TrainingSpec
from runner.scheduler import task_requests
from runner.scheduler.task_requests import TaskRequest
from runner.scheduler.workloads.base import Workload
from runner.store.attempt import Attempt, Evidence
from runner.store.folder import RunFolder, batches_folder, input_task, weights_folder

DOCUMENTS = "inputs/documents.json"
UNBUILT = "an op that it needs is not built"
_AXES_OF_THE_WORKER = [
    field.name for field in fields(TrainingSpec) if field.name in axes.BUILT_IN.keys() - {"ds_config"}
]
_FIELDS_OF_THE_WORKER = {
    "global_batch",
    "micro_batch",
    "keeps_micro_batches",
    "max_grad_norm",
    "autocast",
    "ds_config",
    "follows",
}
# SGD's steps follow the gradient's size, where Adam's do not. Unclipped, the first factor would make training unstable.
_SGD_LR_FACTOR = {"active": 30, "inactive": 5}
# As Trainer documents them. It is not given these, and the other drivers and the reference are.
_TRAINER_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_LONGEST_EAGER = 1024  # beyond this, the attention matrix alone could exhaust a device


class BuiltInTraining(Workload):
    """Cells run a driver of the worker's, and are compared with plain PyTorch or with a control cell."""

    def inputs(self, stack: str, model: str, task: str, source: str | None) -> list[TaskRequest]:
        """The weights come first, since the batches can need their tokenizer."""
        plan = self.plan
        every_cell = (*plan.runnable(), *plan.controls.values())
        cells = [cell for cell in every_cell if cell.model == model and cell.task == task]
        rows = max(cell.global_batch for cell in cells)
        requests = [self._weights(stack, model, task, source)]
        for folder, layout in {batches_folder(cell): cell.layout for cell in cells}.items():
            spec = BatchesSpec(
                folder=folder,
                weights=weights_folder(model, task),
                seed=plan.seed,
                seq_len=plan.seq_len,
                train_rows=plan.steps * rows,
                eval_rows=rows,
                layout=layout,
                documents=DOCUMENTS if plan.data else None,
            )
            requests.append(TaskRequest(stack, input_task(folder), "batches", asdict(spec)))
        return requests

    def cell(self, stack: str, cell: Cell, evidence: Evidence) -> TaskRequest:
        """If an op that the cell needs has failed to compile, the task ends at once as unsupported."""
        cell = self.plan.cell_on_stack(stack, cell)
        ops = [task_requests.op(stack, builder) for builder in builtin.compiled_ops(cell.axes, cell.ds_config)]
        last_builds = [evidence.of(stack, op.task)[-1] for op in ops if evidence.of(stack, op.task)]
        unbuilt = next((_why_unbuilt(build) for build in last_builds if build.status not in ("ok", "lost")), "")
        awaited = () if unbuilt else tuple(op.spec["folder"] for op in ops)
        spec = _training(self.plan, cell, unbuilt_op=unbuilt, records_reach=not cell.as_production)
        return TaskRequest(stack, cell.id, "training", spec, cell.nodes, _ranks_in_each_phase(cell), ops=awaited)

    def reference(self, stack: str, key: ReferenceKey, repeat: int, note: str) -> TaskRequest:
        """The repeats round differently from the reference, and are otherwise the same."""
        control = self.plan.cell_on_stack(stack, self.plan.controls[key.reference_group])
        members = [cell for cell in self.plan.runnable() if cell.reference_group == key.reference_group]
        task = key.task(repeat)
        if key.kind == "control":
            spec = _control_spec(self.plan, control, members, repeat)
            return TaskRequest(stack, task, "training", spec, control.nodes, (control.procs_per_node,), note=note)
        return TaskRequest(stack, task, "training", _one_process_spec(self.plan, control, members, key, repeat))

    def timed(self, stack: str, cell: Cell, number: int) -> TaskRequest:
        plan = self.plan
        assert plan.timed is not None
        scenario = cell.scenario.timed_as
        cell = plan.cell_on_stack(stack, cell)
        spec = _training(
            plan,
            cell,
            scenario=scenario,
            resume_from="step",
            steps=plan.timed.all_steps,
            timed_steps=plan.timed.steps,
            profiled=number == timed_runs.PROFILED,
            message_bytes=plan.timed.message_bytes if scenario == "network" else [],
            probes=False,
        )
        name = timed_runs.task(cell.id, number)
        return TaskRequest(stack, name, "training", spec, cell.nodes, (cell.procs_per_node,), pair=number)

    def cut_short(self, traced: TaskRequest, last_step: int, with_noise: bool) -> TaskRequest:
        spec = traced.spec | {"last_step": last_step, "traced_noise": with_noise, "records_reach": False}
        return replace(traced, spec=spec, ranks_per_node=traced.ranks_per_node[:1])

    def unfollowed(self, cell: Cell) -> str | None:
        return cell.unfollowed

    def gains_from_forking(self) -> bool:
        return True

    def variables(self) -> dict[str, str]:
        if not self.plan.on_gpus:
            return {}
        return {
            # NVIDIA's images turn it on, which would make the bands of fp32 far wider.
            "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
            # Or transformers would fetch kernels that no lock pins, and fail on a node that has no network.
            "USE_HUB_KERNELS": "NO",
            # Left on after debugging, it would hide every race and spoil every time.
            "CUDA_LAUNCH_BLOCKING": "0",
        }

    def stage_files(self, run: RunFolder) -> None:
        """It reads none. The text of `data=` is written with the run's settings."""

    def host_folders(self) -> list[str]:
        return []

    def source_digests(self) -> dict[str, str]:
        return {}


def _ranks_in_each_phase(cell: Cell) -> tuple[int, ...]:
    """On each node."""
    if not cell.scenario.second_phase:
        return (cell.procs_per_node,)
    if cell.axes["scenario"] != "resume":
        return cell.procs_per_node, 1
    if cell.axes["resume_from"] == "universal":
        return cell.procs_per_node, cell.procs_per_node // 2
    return cell.procs_per_node, cell.procs_per_node


def _control_spec(plan: Plan, control: Cell, members: list[Cell], repeat: int) -> dict[str, Any]:
    spec = _training(plan, control, row_order=repeat)
    if spec["trainer_options"].get("packing"):  # in another order, other rows would be packed together
        spec |= {"row_order": 0, "noise_seed": repeat}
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
    noise_seed = 0
    if control.keeps_micro_batches:  # so its repeats cannot round differently by splitting a batch differently
        micro_batch_of_repeat = {}
        noise_seed = repeat if repeat not in (FUSED_REPEAT, WIDER_REPEAT) else 0
    is_fused = plan.seq_len > _LONGEST_EAGER or repeat == FUSED_REPEAT
    return _training(
        plan,
        control,
        driver="reference",
        ds_config=None,
        ds_keys=[],
        parallel="none",
        checkpointing="none",
        attention="sdpa" if is_fused else "eager",
        micro_batch=micro_batch_of_repeat.get(repeat, largest),
        row_order=repeat,
        noise_seed=noise_seed,
        wider=repeat == WIDER_REPEAT,
        skipped_steps=list(key.skipped_steps),
    )


def _training(plan: Plan, cell: Cell, **changes: Any) -> dict[str, Any]:
    assert plan.recipe, "Only a plan of two logs has no recipe, and it runs nothing."
    factor = _SGD_LR_FACTOR[str(cell.axes["clipping"])] if cell.axes["optimizer"] == "sgd" else 1
    values = {
        **plan.recipe.model_dump(),
        **{name: cell.axes[name] for name in _AXES_OF_THE_WORKER},
        **cell.model_dump(include=_FIELDS_OF_THE_WORKER),
        "lr": plan.recipe.lr or factor * plan.models[cell.model].lr,
        "weights": weights_folder(cell.model, cell.task),
        "batches": batches_folder(cell),
        "steps": plan.steps,
        "seed": plan.seed,
        "trl": cell.axes["driver"] if cell.axes["driver"] in ON_TRL else "",
        "ds_keys": list(options.of(cell.axes, "ds")),
        "trainer_options": options.applied_to({}, options.of(cell.axes, "trainer")),
        "peft_options": options.applied_to({}, options.of(cell.axes, "peft")),
    }
    if cell.axes["defaults"] == "library":
        values |= _TRAINER_DEFAULTS
        if cell.axes["schedule"] == "warmup":
            values["schedule"] = "linear"
    return asdict(TrainingSpec(**values | changes))


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, max(1, limit) + 1) if number % size == 0)


def _why_unbuilt(build: Attempt) -> str:
    if build.status == "unsupported":
        return f"{UNBUILT}: {build.summary}"
    return f"{UNBUILT}: DeepSpeed's {build.task.removeprefix('op.')} does not compile here (see {build.folder})"
