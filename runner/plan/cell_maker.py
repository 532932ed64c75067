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
from runner.plan import axes, rules, sizes
from runner.plan.cell_config import builtin, overlay, user_axes
from runner.plan.cell_config.builtin import Sizes
from runner.plan.cells import Cell
from runner.plan.command import Template
from runner.plan.covering import Point
from runner.plan.matrix import Matrix
from runner.protocol.scenarios import SCENARIOS

_NEVER_REACHED = 1e6  # a limit that keeps clipping's code on its path, and never engages
_REFERENCE_GROUP_AXES = [name for name, axis in axes.AXES.items() if axis.changes_result]
_PLAINEST: Point = {"hpz": 1, "quantize": "none", "driver": "engine", "resume_from": "step"}


@dataclass(frozen=True)
class CellMaker:
    settings: Settings
    setting: rules.RuleContext
    matrix: Matrix
    device: str
    gpus: int | None  # where all of a cell's ranks must fit on one machine's
    global_batch: int
    template: Template | None = None

    def make(self, point: Point, global_batch: int | None = None, user: UserConfig | None = None) -> Cell:
        user = user or self.matrix.configs.get(str(point["ds_config"]))
        ranks, shares = int(point["nodes"]) * self.setting.procs(point), self.setting.shares(point)
        global_batch = global_batch or self._batch(point, user)
        clip = self.settings.recipe.max_grad_norm if point["clipping"] == "active" else _NEVER_REACHED
        batch = Sizes(global_batch, global_batch // shares, ranks, self.setting.models[str(point["model"])].bucket_size)
        config = None if point["parallel"] in axes.WITHOUT_DEEPSPEED else self._config(point, batch, clip, user)
        if lacking := [
            axis for axis, key in overlay.SECTIONS.items() if point[axis] == "own" and key not in (config or {})
        ]:
            raise UsageError(f"matrix.{lacking[0]}=own needs a ds_config= that has a {overlay.SECTIONS[lacking[0]]}.")
        autocast = point["parallel"] in ("ddp", "tp") and point["precision"] != "fp32"
        reference_group = axes.label(_as_the_reference(point), _REFERENCE_GROUP_AXES)
        if autocast:
            reference_group += "-autocast"
        cell = Cell(
            id=axes.label(point),
            axes=point,
            ranks=ranks,
            global_batch=global_batch,
            micro_batch=batch.micro_batch,
            max_grad_norm=keys.given(config, "gradient_clipping", clip),
            autocast=autocast,
            ds_config=config,
            reference_group=f"{reference_group}-b{global_batch}",
            cannot_run=self._too_few_gpus(ranks),
        )
        if self.template:
            return self.template.fitted(cell)
        return _following(cell, config, clip) if user and config else cell

    def control(self, members: list[Cell]) -> Cell:
        """The family's widest cell, since that is known to fit, with its risky options off."""
        widest = max(members, key=lambda cell: (cell.ranks, -int(cell.axes["grad_accum"])))
        chosen = {name: axes.parse(name, value, "control") for name, value in self.settings.control.items()}
        if fixed := [name for name in chosen if name in _REFERENCE_GROUP_AXES]:
            raise UsageError(f"control.{fixed[0]} would change the result, so it follows each cell. Leave it out.")
        if self.template:
            point = self.template.control(members) | chosen
        elif widest.unfollowed:
            point = _as_the_reference(widest.axes) | {"resume_from": "step"}
        else:
            sharded: Point = {"zero_stage": 3} if widest.axes["parallel"] == "zero" else {}
            point = _as_the_reference(widest.axes) | _PLAINEST | sharded | chosen
        point = axes.settle(point, self.setting.procs_per_node)
        if chosen and (problem := rules.why_not(point, replace(self.setting, global_batch=widest.global_batch))):
            raise UsageError(f"The control cell {axes.label(point)} cannot run: {problem}")
        return self.make(point, widest.global_batch)

    def under(self, config: UserConfig, cell: Cell) -> Cell:
        """The cell as a candidate runs it that has a config of its own. It keeps its name, and its global batch."""
        point = self.matrix.under(config, cell.axes, self.setting) | {"scenario": cell.axes["scenario"]}
        cure = f"Qualify each on its own, with ds_config=FIRST,{config.path}."
        if point["precision"] != cell.axes["precision"]:
            raise UsageError(
                f"{config.path} is {point['precision']}, where the baseline is {cell.axes['precision']}. {cure}"
            )
        if problem := rules.why_not(point, replace(self.setting, global_batch=cell.global_batch, configs={})):
            raise UsageError(f"{cell.id} cannot run with {config.path}: {problem}")
        changed = self.make(point, cell.global_batch, config)
        if changed.unfollowed and not cell.unfollowed:
            raise UsageError(f"Plain PyTorch cannot follow {changed.unfollowed} in {config.path}. {cure}")
        return changed.model_copy(update={"id": cell.id, "reference_group": cell.reference_group})

    def _too_few_gpus(self, ranks: int) -> str | None:
        if self.gpus is None or ranks <= self.gpus * self.settings.ranks_per_gpu:
            return None
        cure = "device=cpu"
        starts_its_own_ranks = self.template and self.template.job.per == "node"
        if not starts_its_own_ranks and not self.settings.timing.enabled:
            cure = f"ranks_per_gpu={math.ceil(ranks / self.gpus)} or device=cpu"
        return f"it needs {ranks} GPUs, and this machine has {self.gpus}; {cure} would run it"

    def _batch(self, point: Point, user: UserConfig | None) -> int:
        shares, content = self.setting.shares(point), user.content if user and not self.settings.global_batch else {}
        whole, micro, _ = (keys.given(content, key) for key in overlay.BATCH_KEYS)
        if micro := self.settings.micro_batch or micro:
            return int(micro * shares)
        usual = whole if whole and whole % shares == 0 else self.global_batch
        return int(usual * (int(point["nodes"]) if point["scaling"] == "weak" else 1))

    def _config(self, point: Point, batch: Sizes, clip: float, user: UserConfig | None) -> dict[str, Any]:
        ours = builtin.render(point, batch, clip, self.device, self.settings.site.nvme_path)
        if user is None:
            return ours
        config = overlay.with_axes(user, point, self.matrix.named, ours)
        fixed = overlay.with_batch(config, point, batch)
        if self.template:  # the script fills in "auto" from its own arguments
            return {key: value if value == "auto" else fixed.get(key, value) for key, value in config.items()}
        model = self.setting.models[str(point["model"])]
        return overlay.without_auto(
            fixed, point, self.settings.recipe, model.lr, self.settings.steps, sizes.hidden_size(model)
        )


def _following(cell: Cell, config: dict[str, Any], usual_clip: float) -> Cell:
    """Cells share a reference for as long as their configs agree on all that it follows."""
    follows, unfollowed = user_axes.to_follow(config), user_axes.why_unfollowed(config, str(cell.axes["precision"]))
    own = f"-{digest([follows, cell.max_grad_norm])[:6]}" if follows or cell.max_grad_norm != usual_clip else ""
    reference_group = cell.id if unfollowed else cell.reference_group + own
    return cell.model_copy(update={"follows": follows, "unfollowed": unfollowed, "reference_group": reference_group})


def _as_the_reference(point: Point) -> Point:
    scenario = SCENARIOS[str(point["scenario"])]
    unused = [] if scenario.trains else [name for name in _REFERENCE_GROUP_AXES if name not in ("model", "precision")]
    same: Point = {"optimizer": "adamw"} if point["optimizer"] == "deepspeed" else {}
    return point | same | {name: axes.DEFAULTS[name] for name in unused} | {"scenario": scenario.reference}
