"""Each kind of task, as an order for the worker."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from runner.judge.yardstick import REPEATS, Target
from runner.plan import axes
from runner.plan.cells import Cell, Plan
from runner.worker.protocol import Batches, Training, Weights

SURVEY = "survey"
_LONGEST_EAGER = 1024  # beyond this, the attention matrix alone could exhaust a device


@dataclass(frozen=True)
class Order:
    stack: str
    task: str
    kind: Literal["survey", "weights", "batches", "training"]
    spec: dict[str, Any]
    nodes: int = 1
    ranks_per_node: int = 1
    cold: bool = False
    note: str = ""


def weights_folder(model: str) -> str:
    return f"inputs/weights.{axes.slug(model)}"


def batches_folder(model: str) -> str:
    return f"inputs/batches.{axes.slug(model)}"


def survey(stack: str) -> Order:
    return Order(stack, SURVEY, "survey", {})


def inputs(stack: str, plan: Plan, name: str) -> list[Order]:
    """The weights first, since the batches can need their tokenizer."""
    model = plan.models[name]
    rows = max(cell.global_batch for cell in plan.cells if cell.model == name)
    weights = Weights(weights_folder(name), model.config, plan.seed, model.pretrain_steps)
    batches = Batches(batches_folder(name), weights.folder, plan.seed, plan.seq_len, plan.steps * rows, rows)
    return [
        Order(stack, weights.folder.removeprefix("inputs/"), "weights", asdict(weights)),
        Order(stack, batches.folder.removeprefix("inputs/"), "batches", asdict(batches)),
    ]


def cell(stack: str, plan: Plan, planned: Cell) -> Order:
    return Order(stack, planned.id, "training", _training(plan, planned), planned.nodes, plan.procs_per_node)


def yardstick(stack: str, plan: Plan, target: Target, repeat: int, note: str) -> Order:
    """Repeat 0 is the reference itself. The others round differently, and are otherwise the same."""
    control = plan.controls[target.family]
    if target.kind == "control":
        spec = _training(plan, control, row_order=repeat)
        return Order(stack, target.task(repeat), "training", spec, control.nodes, plan.procs_per_node, note=note)

    sizes = [member.micro_batch for member in plan.runnable() if member.family == target.family]
    largest, smallest = max(sizes), min(sizes)
    finer = max(size for size in range(1, max(2, smallest)) if control.global_batch % size == 0)
    spec = _training(
        plan,
        control,
        driver="reference",
        ds_config=None,
        attention="eager" if plan.seq_len <= _LONGEST_EAGER else "sdpa",
        micro_batch={2: smallest, 3: finer}.get(repeat, largest),
        row_order=repeat,
        wider=repeat == REPEATS,
        skipped_steps=list(target.skipped_steps),
    )
    return Order(stack, target.task(repeat), "training", spec)


def _training(plan: Plan, planned: Cell, **changes: Any) -> dict[str, Any]:
    fields = {
        **plan.recipe.model_dump(),
        **{name: planned.axes[name] for name in ("driver", "scenario", "precision", "attention")},
        "lr": plan.recipe.lr or plan.models[planned.model].lr,
        "weights": weights_folder(planned.model),
        "batches": batches_folder(planned.model),
        "steps": plan.steps,
        "global_batch": planned.global_batch,
        "micro_batch": planned.micro_batch,
        "seed": plan.seed,
        "ds_config": planned.ds_config,
    }
    return asdict(Training(**fields | changes))
