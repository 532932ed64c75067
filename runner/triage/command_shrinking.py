"""Shrinks a cell of the user's own command: the axes that reach it, its DeepSpeed config, and `command.config`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.config.document import Document, Keys
from runner.config.record import digest
from runner.plan import axes, options
from runner.plan.axes import Value
from runner.plan.cells import PlannedCommand
from runner.store.folder import RunFolder
from runner.triage.reductions import CellSetup, Reduction
from runner.triage.shrinking import FailingRun, Shrinker
from runner.triage.target import TargetFinding
from runner.triage.trials import path_list

JOB_CONFIG = "command.config"  # the first part of the key of a setting in that file
_REPLACED_SETTINGS = ("matrix", "ds_config", "steps", "micro_batch", "global_batch", "paired", "include", "exclude")
# A top-level key of YAML, with the lines of its value.
_YAML_ENTRY = re.compile(r"^([A-Za-z_]\w*):(.*(?:\n(?:[ \t-].*)?(?=\n|\Z))*)\n?", re.MULTILINE)


@dataclass(frozen=True)
class CommandSetup(CellSetup):
    """Of a command, only what reaches it can be simplified."""

    effective_axes: tuple[str, ...] = ()
    job_config: str = ""  # the template of `command.config`, where that is YAML

    @classmethod
    def of(cls, target: TargetFinding) -> CommandSetup:
        """Takes the cell that has the finding. accelerate's inline settings are too few to be worth removing."""
        cell = target.cell
        command = _command_of(target)
        whole = CellSetup.from_cell(cell)
        is_inline = cell.accelerate_config is not None and not _has_a_file(cell.accelerate_config)
        config = whole.config if "ds_config" in command.uses and not is_inline else None
        is_yaml = command.config is not None and Path(command.config).suffix in (".yaml", ".yml")
        job_config = Document.load(Path(command.config).expanduser()).text if command.config and is_yaml else ""
        return cls(whole.axes, config, tuple(name for name in cell.relevant_axes if name in whole.axes), job_config)

    def needed_axes(self) -> dict[str, Value]:
        """Leaves out the user's own axes, whose values have no order from simple to complex."""
        names = [name for name in self.effective_axes if name in axes.OF_A_COMMAND and name != "scenario"]
        return CellSetup({name: self.axes[name] for name in names}, None).needed_axes()

    def needed_keys(self) -> dict[Keys, Any]:
        """Also those of `command.config`, except where a placeholder fills one in."""
        entries = {(JOB_CONFIG, match[1]): " ".join(match[2].split()) for match in self._removable_entries()}
        return super().needed_keys() | entries

    def apply(self, reductions: Iterable[Reduction]) -> CommandSetup:
        reductions = list(reductions)
        removed = {reduction.key[1] for reduction in reductions if reduction.key[:1] == (JOB_CONFIG,)}
        simpler = super().apply(reduction for reduction in reductions if reduction.key[:1] != (JOB_CONFIG,))
        job_config = _YAML_ENTRY.sub(lambda match: "" if match[1] in removed else match[0], self.job_config)
        return replace(self, axes=simpler.axes, config=simpler.config, job_config=job_config)

    def _removable_entries(self) -> Iterator[re.Match[str]]:
        return (match for match in _YAML_ENTRY.finditer(self.job_config) if "{{" not in match[2])


@dataclass(frozen=True)
class CommandShrinker(Shrinker):
    """Each variant is a run of its own, since each may have another `command.config`."""

    is_probed: bool  # so that `steps=` can cut it short

    def setup_of(self, target: TargetFinding) -> CommandSetup:
        return CommandSetup.of(target)

    def steps_of(self, target: TargetFinding) -> int | None:
        command = _command_of(target)
        is_told = "steps" in command.uses or (command.cut_short and self.is_probed)
        return target.manifest.plan.steps if is_told else None

    def _fewer_steps(self) -> list[int]:
        return super()._fewer_steps() if self.is_probed or self.steps_of(self.target) else []

    def _try_setups(self, setups: Sequence[CellSetup], steps: int | None) -> list[FailingRun | None]:
        return [self._try(setup, steps) for setup in setups]

    def _try(self, setup: CellSetup, steps: int | None) -> FailingRun | None:
        assert isinstance(setup, CommandSetup)
        named = self._axes_to_name(setup)
        baseline, candidate = self.trials.ends(self.target.manifest, self.target.candidate)
        overrides = self._overrides(setup, named, steps)
        arguments = self.trials.arguments_for(baseline, candidate, *overrides, without=_REPLACED_SETTINGS)
        for repeat in range(1, self.repeats + 1):
            (trial,) = self.trials.run([(f"smaller {repeat}", arguments)])
            for failing_run in self._failing_cells(trial).values():
                if named.items() <= self.setup_of(failing_run.target).axes.items():
                    return failing_run
        return None

    def _axes_to_name(self, setup: CommandSetup) -> dict[str, Value]:
        """The others stay as the config has them. Naming one would overwrite an "auto" that the script fills in."""
        original = self.setup_of(self.target).axes
        named = {*self.trials.request.settings.matrix, *_command_of(self.target).uses, "nodes", "procs_per_node"}
        names = [name for name in setup.effective_axes if name in named or setup.axes[name] != original[name]]
        return {name: setup.axes[name] for name in names if name not in ("ds_config", "scenario")}

    def _overrides(self, setup: CommandSetup, named: dict[str, Value], steps: int | None) -> list[str]:
        command = _command_of(self.target)
        overrides = [f"matrix.{name}={json.dumps(str(value), ensure_ascii=False)}" for name, value in named.items()]
        # What these had set is in the config by now.
        overrides += [
            f"matrix.{name}=default" for name in filter(options.is_option, self.trials.request.settings.matrix)
        ]
        overrides += ["paired=[]", "include=[]", "exclude=[]", "cover=null", "cells=[]", "global_batch=null"]
        overrides += [f"micro_batch={self.target.cell.micro_batch}", f"command.repeats={min(command.repeats, 1)}"]
        overrides.append(f"command.run={command.run}")  # in which placeholders have replaced the configs' paths
        if command.resume:
            overrides.append(f"command.resume={command.resume}")
        if steps:
            overrides.append(f"steps={steps}")
        overrides.append(f"timing.enabled={str(self.target.timed).lower()}")
        if setup.job_config:
            overrides.append(f"command.config={self._write(setup.job_config, '.yaml')}")
        return [*overrides, f"ds_config={path_list(self._ds_config_files(setup))}"]

    def _ds_config_files(self, setup: CommandSetup) -> list[Path]:
        files = [] if setup.config is None else [self._write(json.dumps(setup.config, indent=1), ".json")]
        accelerate = self.target.cell.accelerate_config
        if accelerate is None:
            return files
        if files:
            settings = accelerate["deepspeed_config"] | {"deepspeed_config_file": str(files[0])}
            accelerate = accelerate | {"deepspeed_config": settings}
        return [self._write(json.dumps(accelerate, indent=1), ".yaml")]

    def _write(self, text: str, suffix: str) -> Path:
        name = f"configs/c{digest(text)[:6]}{suffix}"
        RunFolder(self.trials.home).write(name, text)
        return self.trials.home / name


def _command_of(target: TargetFinding) -> PlannedCommand:
    assert target.manifest.plan.command is not None
    return target.manifest.plan.command


def _has_a_file(accelerate_config: dict[str, Any]) -> bool:
    return bool(accelerate_config["deepspeed_config"].get("deepspeed_config_file"))
