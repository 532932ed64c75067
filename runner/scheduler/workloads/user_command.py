"""The tasks of a run of the user's own command."""

from __future__ import annotations

import shutil
from dataclasses import asdict, replace
from pathlib import Path

from runner.config.document import Document
from runner.judge import timed_runs
from runner.judge.references import ReferenceKey
from runner.plan import command, command_files
from runner.plan.cells import Cell, Plan, PlannedCommand
from runner.protocol.files import atomic_replace
from runner.protocol.task_specs import CommandSpec
from runner.scheduler.task_requests import TaskRequest
from runner.scheduler.workloads.base import Workload
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder, weights_folder

_COPIED_FILES = "inputs/command"
_CONFIG_TEMPLATE = "inputs/command-config"


class UserCommand(Workload):
    """Every cell, and every repeat of a control, is one run of the command."""

    def __init__(self, plan: Plan, planned: PlannedCommand) -> None:
        super().__init__(plan)
        self._command = planned

    def inputs(self, stack: str, model: str, task: str, source: str | None) -> list[TaskRequest]:
        return [self._weights(stack, model, task, source)] if "model" in self._command.uses else []

    def cell(self, stack: str, cell: Cell, evidence: Evidence) -> TaskRequest:
        cell = self.plan.cell_on_stack(stack, cell)
        return self._request(stack, cell.id, cell, self._spec(cell))

    def reference(self, stack: str, key: ReferenceKey, repeat: int, note: str) -> TaskRequest:
        as_a_cell = self.plan.cells_used_as_controls().get(key.reference_group) if repeat == 0 else None
        control = self.plan.cell_on_stack(stack, self.plan.controls[key.reference_group])
        spec = self._spec(control)
        if repeat:
            spec = replace(spec, noise_seed=repeat, resume=None)
        return self._request(stack, as_a_cell or key.task(repeat), control, spec)

    def timed(self, stack: str, cell: Cell, number: int) -> TaskRequest:
        assert self.plan.timed is not None
        cell = self.plan.cell_on_stack(stack, cell)
        steps = self.plan.timed.all_steps
        spec = self._spec(cell)
        values = spec.values | {"steps": str(steps)}
        spec = replace(spec, values=values, last_step=steps, timed_steps=self.plan.timed.steps, resume=None)
        spec = replace(spec, profiled=number == timed_runs.PROFILED)
        return replace(self._request(stack, timed_runs.task(cell.id, number), cell, spec), pair=number)

    def cut_short(self, traced: TaskRequest, last_step: int, with_noise: bool) -> TaskRequest:
        spec = traced.spec | {"last_step": last_step, "noise_seed": int(with_noise), "resume": None}
        return replace(traced, spec=spec, ranks_per_node=traced.ranks_per_node[:3])

    def unfollowed(self, cell: Cell) -> str | None:
        return cell.unfollowed or "the command"

    def gains_from_forking(self) -> bool:
        return False

    def stage_files(self, run: RunFolder) -> None:
        for name, source in command.files_to_copy(self._command).items():
            copy = run.path / _COPIED_FILES / name
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with atomic_replace(copy) as partial:
                    shutil.copy(source, partial)
        if self._command.config:
            template = Path(self._command.config).expanduser()
            run.write(Path(_CONFIG_TEMPLATE, template.name), Document.load(template).text)

    def host_folders(self) -> list[str]:
        return [self._command.folder] if self._command.folder and not self._command.files else []

    def source_digests(self) -> dict[str, str]:
        return command_files.digests(self._command)

    def _request(self, stack: str, task: str, cell: Cell, spec: CommandSpec) -> TaskRequest:
        """Its phases prepare, run, read the results, and may then resume."""
        ranks_per_node: tuple[int, ...] = (1, cell.procs_per_node, 1)
        if spec.resume:
            ranks_per_node += (cell.procs_per_node,)
        silence_s = self._command.silence
        return TaskRequest(stack, task, "command", asdict(spec), cell.nodes, ranks_per_node, silence_s=silence_s)

    def _spec(self, cell: Cell) -> CommandSpec:
        planned = self._command
        return CommandSpec(
            **planned.model_dump(include={"run", "per", "prepare", "probes", "metrics", "pattern", "series"}),
            resume=None if cell.as_production else planned.resume,
            as_production=cell.as_production,
            folder=_COPIED_FILES if planned.files else planned.folder,
            config=f"{_CONFIG_TEMPLATE}/{Path(planned.config).name}" if planned.config else None,
            ds_config=cell.ds_config or {},
            values=self._placeholder_values(cell),
            precision=str(cell.axes["precision"]) if "precision" in cell.relevant_axes else "unknown",
            weights=weights_folder(cell.model) if "model" in planned.uses else None,
            accelerate_config=cell.accelerate_config,
            last_step=self.plan.steps if planned.cut_short else None,
        )

    def _placeholder_values(self, cell: Cell) -> dict[str, str]:
        values = cell.axes | cell.model_dump(include={"micro_batch", "global_batch", "max_grad_norm"})
        values |= self.plan.model_dump(include={"steps", "seed", "seq_len"})
        values["resume_step"] = self.plan.steps // 2
        values["procs_per_node"] = cell.procs_per_node
        values |= {half: str(cell.axes["precision"] == half).lower() for half in ("bf16", "fp16")}
        return {name: str(value) for name, value in values.items()}
