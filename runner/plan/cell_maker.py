"""Turns a point of the matrix into a cell: its batch, its DeepSpeed config, and what it is measured against."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from runner.config.record import digest
from runner.config.settings import Settings
from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.errors import UsageError
from runner.plan import axes, devices, options, rules, sizes
from runner.plan.axes import AxisSet, Point
from runner.plan.cell_config import accelerate, builtin, overlay, reference_settings
from runner.plan.cell_config.builtin import Sizes
from runner.plan.cells import Cell
from runner.plan.command import CommandTemplate
from runner.plan.matrix import Matrix
from runner.protocol import auto_sizes
from runner.protocol.drivers import ON_TRL
from runner.protocol.loops import LOOPS
from runner.protocol.model_tasks import TAKE_MEDIA
from runner.protocol.scenarios import SCENARIOS
from runner.protocol.templates import ACCELERATE_CONFIG

_INACTIVE_CLIP_NORM = 1e6  # the clipping code still runs, but no gradient is this large
_AXES_OF_ANY_CONTROL: Point = {"resume_from": "step", "run_as": "probed"}
_CONTROL_AXES: Point = _AXES_OF_ANY_CONTROL | {
    "hpz": 1,
    "quantize": "none",
    "overlap_comm": "default",
}


@dataclass(frozen=True)
class CellMaker:
    """Builds the cells of one plan, and their controls."""

    settings: Settings
    context: rules.RuleContext
    matrix: Matrix
    device: str
    gpu_limit: int | None  # this machine's GPUs, if all the ranks of a cell must fit on them
    default_global_batch: int
    template: CommandTemplate | None = None

    def make(self, point: Point, global_batch: int | None = None, user_config: UserConfig | None = None) -> Cell:
        """Builds the cell for a valid point. The optional arguments replace what the point would get."""
        user_config = user_config or self.matrix.configs.get(str(point["ds_config"]))
        global_batch = global_batch or self._global_batch(point, user_config)
        cell_sizes = Sizes(
            global_batch=global_batch,
            micro_batch=global_batch // self.context.micro_batches_per_step(point),
            ranks=self.context.world_size(point),
            bucket=self._bucket_size(point),
        )
        clip_norm = self.settings.recipe.max_grad_norm if point["clipping"] == "active" else _INACTIVE_CLIP_NORM
        ds_config = self._ds_config(point, cell_sizes, clip_norm, user_config)
        if ds_config:
            ds_config = options.applied_to(ds_config, options.of(point, "ds"))
        _require_sections(point, ds_config or {})
        autocast = point["parallel"] in ("ddp", "tp") and point["precision"] != "fp32"
        reference_group = _reference_group(self.matrix.axis_set, point, autocast, global_batch)
        keeps_micro_batches = self._may_mix_rows(point)
        if keeps_micro_batches:
            reference_group += f"-m{cell_sizes.micro_batch}"
        cell = Cell(
            id=self.matrix.axis_set.label(point),
            axes=point,
            ranks=cell_sizes.ranks,
            global_batch=global_batch,
            micro_batch=cell_sizes.micro_batch,
            max_grad_norm=keys.get_explicit(ds_config, "gradient_clipping", clip_norm),
            autocast=autocast,
            ds_config=ds_config,
            reference_group=reference_group,
            keeps_micro_batches=keeps_micro_batches,
            cannot_run=self._why_too_few_gpus(cell_sizes.ranks),
        )
        if self.template and ACCELERATE_CONFIG in self.template.job.uses:
            cell = cell.model_copy(
                update={"accelerate_config": accelerate.for_cell(user_config, ds_config or {}, point)}
            )
        if self.template:
            return self.template.as_command_cell(cell)
        return _with_reference_settings(cell, clip_norm)

    def make_control(self, members: list[Cell]) -> Cell:
        """Builds the control cell of a reference group.

        It starts from the member with the most ranks, which is known to fit, and turns its risky options off.
        """
        largest = max(members, key=lambda cell: (cell.ranks, -int(cell.axes["grad_accum"])))
        overrides = self._control_overrides()
        if self.template:
            point = self.template.control_point(members) | overrides
        elif largest.unfollowed:
            point = _reference_point(self.matrix.axis_set, largest.axes) | _AXES_OF_ANY_CONTROL
            point["loop"] = largest.axes["loop"]
        else:
            point = _without_risky_options(_reference_point(self.matrix.axis_set, largest.axes))
            point |= overrides
        point = axes.resolve(point, self.context.procs_per_node)
        if overrides:
            problem = rules.why_invalid(point, replace(self.context, global_batch=largest.global_batch))
            if problem:
                raise UsageError(f"The control cell {self.matrix.axis_set.label(point)} cannot run: {problem}")
        return self.make(point, largest.global_batch)

    def with_candidate_config(self, config: UserConfig, cell: Cell) -> Cell:
        """Rebuilds a cell for a candidate that has its own ds_config. The id and the global batch stay the same."""
        point = self.matrix.with_config(config, cell.axes, self.context)
        point["scenario"] = cell.axes["scenario"]
        hint = f"Qualify each on its own, with ds_config=FIRST,{config.path}."
        if point["precision"] != cell.axes["precision"]:
            raise UsageError(
                f"{config.path} is {point['precision']}, where the baseline is {cell.axes['precision']}. {hint}"
            )
        problem = rules.why_invalid(point, replace(self.context, global_batch=cell.global_batch, configs={}))
        if problem:
            raise UsageError(f"{cell.id} cannot run with {config.path}: {problem}")
        rebuilt = self.make(point, cell.global_batch, config)
        if rebuilt.unfollowed and not cell.unfollowed:
            raise UsageError(f"Plain PyTorch cannot follow {rebuilt.unfollowed} in {config.path}. {hint}")
        return rebuilt.model_copy(update={"id": cell.id, "reference_group": cell.reference_group})

    def _control_overrides(self) -> Point:
        overrides = {
            name: self.matrix.axis_set.parse(name, value, "control") for name, value in self.settings.control.items()
        }
        for name in overrides:
            if name in self.matrix.axis_set.changing_the_result():
                raise UsageError(f"control.{name} would change the result, so it follows each cell. Leave it out.")
        return overrides

    def _may_mix_rows(self, point: Point) -> bool:
        if self.template or not SCENARIOS[str(point["scenario"])].trains:
            return False
        takes_media = point["task"] in TAKE_MEDIA
        return takes_media or point["router_loss"] == "true" or self.context.models[str(point["model"])].mixes_rows

    def _bucket_size(self, point: Point) -> int:
        """With `overlap_comm=true` it is the size that transformers gives for "auto", if that is smaller.

        Some tensors then fit in a bucket and others do not, and ZeRO orders its streams differently for each kind.
        """
        model = self.context.models[str(point["model"])]
        hidden_size = sizes.hidden_size(model)
        if point["overlap_comm"] != "true" or hidden_size is None or self.template:
            return model.bucket_size
        return min(model.bucket_size, auto_sizes.of(hidden_size)["reduce_bucket_size"])

    def _why_too_few_gpus(self, ranks: int) -> str | None:
        if self.gpu_limit is None or ranks <= self.gpu_limit * devices.most_ranks_per_gpu(self.settings, self.template):
            return None
        hint = "device=cpu"
        if devices.why_ranks_cannot_share(self.settings, self.template) is None:
            hint = f"ranks_per_gpu={math.ceil(ranks / self.gpu_limit)} or device=cpu"
        return f"it needs {ranks} GPUs, and this machine has {self.gpu_limit}; {hint} would run it"

    def _global_batch(self, point: Point, user_config: UserConfig | None) -> int:
        micro_batches = self.context.micro_batches_per_step(point)
        content = user_config.content if user_config and not self.settings.global_batch else {}
        micro_batch = self.settings.micro_batch or keys.get_explicit(content, "train_micro_batch_size_per_gpu")
        if micro_batch:
            return int(micro_batch * micro_batches)

        global_batch = keys.get_explicit(content, "train_batch_size")
        if not global_batch or global_batch % micro_batches != 0:
            global_batch = self.default_global_batch
        if point["scaling"] == "weak":
            global_batch *= int(point["nodes"])
        return int(global_batch)

    def _ds_config(
        self, point: Point, cell_sizes: Sizes, clip_norm: float, user_config: UserConfig | None
    ) -> dict[str, Any] | None:
        if point["parallel"] in axes.WITHOUT_DEEPSPEED:
            return None
        builtin_config = builtin.render(point, cell_sizes, clip_norm, self.device, self.settings.site.nvme_path)
        if user_config is None:
            return builtin_config
        config = overlay.with_axes(user_config, point, self.matrix.named_axes, builtin_config)
        batched = overlay.with_batch(config, point, cell_sizes)
        if self.template:  # the script fills in "auto" from its own arguments
            return {key: value if value == "auto" else batched.get(key, value) for key, value in config.items()}
        model = self.context.models[str(point["model"])]
        return overlay.fill_auto(
            batched, point, self.settings.recipe, model.lr, self.settings.steps, sizes.hidden_size(model)
        )


def _require_sections(point: Point, ds_config: dict[str, Any]) -> None:
    for axis, section in overlay.SECTIONS.items():
        if point[axis] == "own" and section not in ds_config:
            raise UsageError(f"matrix.{axis}=own needs a ds_config= that has a {section}.")
        if section in ds_config and not isinstance(keys.get(ds_config, f"{section}.type"), str):
            raise UsageError(f"The config's {section} has no type. Set matrix.ds.{section}.type too.")


def _reference_group(axis_set: AxisSet, point: Point, autocast: bool, global_batch: int) -> str:
    of_peft = [name for name in point if name.startswith("peft.")]
    name = axis_set.label(_reference_point(axis_set, point), [*axis_set.changing_the_result(), *of_peft])
    if point["driver"] in ON_TRL:  # each has rows and a loss of its own
        name += f"-{point['driver']}"
    if autocast:
        name += "-autocast"
    return f"{name}-b{global_batch}"


def _with_reference_settings(cell: Cell, default_clip_norm: float) -> Cell:
    """Records what the reference takes from the cell's config. Only cells that agree on that share a reference."""
    follows = reference_settings.from_config(cell.ds_config) if cell.ds_config else {}
    unfollowed = reference_settings.unsupported_feature(cell.ds_config or {}, str(cell.axes["precision"]))
    unfollowed = unfollowed or reference_settings.unsupported_trainer_option(options.of(cell.axes, "trainer"))
    if unfollowed:
        reference_group = cell.id
    elif follows or cell.max_grad_norm != default_clip_norm:
        reference_group = f"{cell.reference_group}-{digest([follows, cell.max_grad_norm])[:6]}"
    else:
        reference_group = cell.reference_group
    return cell.model_copy(update={"follows": follows, "unfollowed": unfollowed, "reference_group": reference_group})


def _without_risky_options(point: Point) -> Point:
    """The plainest point that must give the same result. It shards all it can, so that it fits."""
    control = {
        name: value
        for name, value in point.items()
        if not options.is_option(name) or reference_settings.follows_option(name)
    }
    control |= _CONTROL_AXES
    if point["driver"] not in ON_TRL and point["optimizer"] != "lorafa":
        control["driver"] = "engine"
    if point["parallel"] == "zero":
        control["zero_stage"] = 3
    return control


def _reference_point(axis_set: AxisSet, point: Point) -> Point:
    """Returns the point as its reference would run it."""
    scenario = SCENARIOS[str(point["scenario"])]
    reference = dict(point)
    if point["optimizer"] == "deepspeed":
        reference["optimizer"] = "adamw"
    if point["scenario"] != "command" and not LOOPS[str(point["loop"])].changes_result:
        reference["loop"] = "plain"
    if not scenario.trains:
        for name in axis_set.changing_the_result():
            if name not in ("model", "task", "precision"):
                reference[name] = axis_set.defaults[name]
    reference["scenario"] = scenario.reference
    return reference
