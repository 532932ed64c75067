"""Plans the user's own command: its placeholders, its own axes, and which axes reach it at all."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner import logs
from runner.config.document import Document
from runner.config.record import digest
from runner.config.settings import CommandSettings, Settings
from runner.dsconfig.reader import UserConfig
from runner.errors import UsageError, choose_from, nearest
from runner.plan import axes, command_files, command_launchers, options
from runner.plan.axes import Axis, AxisSet, Point, Value
from runner.plan.cell_config import reference_settings
from runner.plan.cells import Cell, PlannedCommand
from runner.plan.matrix import check_size
from runner.protocol import templates

_MAX_COPIED_BYTES = 1 << 30
_LAUNCH_AXES = ("nodes", "procs_per_node", "scenario")
DS_CONFIG_AXES = (
    "zero_stage",
    "offload",
    "hpz",
    "quantize",
    "overlap_comm",
    "precision",
    "grad_accum",
    "clipping",
    "ds_config",
)
_RESULT_NEUTRAL_AXES = ("zero_stage", "offload", "hpz", "quantize", "overlap_comm", "run_as")
_CELL_PLACEHOLDERS = (
    "steps",
    "resume_step",
    "seed",
    "seq_len",
    "micro_batch",
    "global_batch",
    "max_grad_norm",
    "bf16",
    "fp16",
)
# How a command line or a config file turns half precision on, and how a Python script does.
_HALF_BY_OPTION = re.compile(
    r"""--(bf16|fp16)(?=$|["']|\s+(?!false|no\b|0|\{\{)|=(?:true|1))|\b(bf16|fp16)["']?\s*:\s*true"""
    r"""|mixed[-_]precision["']?[\s=:]+["']?(bf16|fp16)""",
    re.IGNORECASE,
)
_HALF_IN_PYTHON = re.compile(r"""\b(bf16|fp16)\s*=\s*True|mixed_precision\s*=\s*["'](bf16|fp16)""")


def sets_the_ds_config(axis: str) -> bool:
    """Whether an axis reaches a command through its DeepSpeed config."""
    return axis in DS_CONFIG_AXES or (options.is_option(axis) and axis.startswith("ds."))


@dataclass(frozen=True)
class CommandTemplate:
    """The user's command, which is filled in and run once for each cell."""

    job: PlannedCommand
    custom_axes: dict[str, list[Value]]  # the axes that the user made up, with their values
    precision: str | None  # the half precision that the command turns on by itself

    @functools.cached_property
    def axis_set(self) -> AxisSet:
        """The built-in axes, and the user's own."""
        custom = {
            name: Axis(values[0], tag=f"{name}_{{}}", always_tagged=True, changes_result=True, dot_in_tag="p")
            for name, values in self.custom_axes.items()
        }
        return axes.OF_A_COMMAND.with_axes(custom)

    @property
    def effective_axes(self) -> list[str]:
        """The axes that can make a difference to the job."""
        used = {*self.job.uses, *_LAUNCH_AXES}
        if self.job.probes:
            used.add("run_as")
        if "ds_config" in used:
            used.update(DS_CONFIG_AXES)
        if "bf16" in used or "fp16" in used:
            used.add("precision")
        if "micro_batch" in used or "global_batch" in used:
            used.add("scaling")
        return [name for name in self.axis_set if name in used]

    def require_effective(self, named_axes: Collection[str]) -> None:
        """Raises UsageError if the user named an axis that makes no difference to the job."""
        unused = {*named_axes, *self.custom_axes}.difference(self.effective_axes)
        if "ds_config" in self.job.uses:
            unused = {name for name in unused if not sets_the_ds_config(name)}
        if not unused:
            return
        name = min(unused)
        placeholder = _braced("ds_config" if sets_the_ds_config(name) else name)
        hint = f"Write {placeholder} in the command or in command.config"
        if options.is_option(name) and not sets_the_ds_config(name):
            hint = "It is for the built-in cells. Give the command an axis of your own, with no dot in its name"
        if sets_the_ds_config(name) and command_launchers.has_an_accelerate_config(self.job.run):
            hint += ", or give accelerate a config that has distributed_type: DEEPSPEED"
        if name == "run_as":
            hint = "Leave out command.probes=false"
        if name in self.custom_axes and (similar := nearest(name, list(axes.OF_A_COMMAND))):
            hint += f", or rename it to {similar}"
        raise UsageError(f"The axis {name} never reaches the job, so it would test nothing. {hint}.")

    def expand(self, points: list[Point]) -> dict[str, Point]:
        """Combines each point with each combination of the custom axes. Returns the results by cell id."""
        check_size(len(points) * math.prod(len(values) for values in self.custom_axes.values()))
        expanded = {}
        for point in points:
            for values in itertools.product(*self.custom_axes.values()):
                combined = point | dict(zip(self.custom_axes, values, strict=True))
                combined["scenario"] = "command"
                expanded[self.label(combined)] = combined
        return expanded

    def as_command_cell(self, cell: Cell) -> Cell:
        """Names and groups a cell by only the axes that reach the command."""
        neutral = list(_RESULT_NEUTRAL_AXES)
        as_set = options.applied_to({}, options.of(cell.axes, "ds"))
        as_set.pop("optimizer", None)
        if not reference_settings.unsupported_feature(as_set, str(cell.axes["precision"])):
            neutral += [
                name for name in filter(options.is_option, cell.axes) if not reference_settings.follows_option(name)
            ]
        return cell.model_copy(
            update={
                "id": self.label(cell.axes),
                "reference_group": self.label(cell.axes, without=neutral),
                "shown": [*self.effective_axes, *filter(options.is_option, cell.axes)],
            }
        )

    def control_point(self, members: list[Cell]) -> Point:
        """Chooses the axes of a reference group's control.

        It keeps a ZeRO stage that the user asked for, since their script may work at no other, and the fewest options.
        """
        base = max(members, key=lambda cell: (cell.axes["zero_stage"], cell.axes["offload"] == "none", -len(cell.axes)))
        point = base.axes | {"run_as": "probed"}
        if len({(cell.axes["hpz"], cell.axes["quantize"]) for cell in members}) > 1:
            point.update(hpz=1, quantize="none")
        return point

    def label(self, point: Point, without: Collection[str] = ()) -> str:
        """Builds a cell's id from the axes that reach the command."""
        names = [name for name in self.effective_axes if name not in ("scenario", *without)]
        names += [name for name in filter(options.is_option, point) if name not in without]
        return f"command-{self.axis_set.label(point, names)}"


def read(
    settings: Settings, matrix: Mapping[str, Any], configs: Collection[UserConfig], steps_are_set: bool
) -> CommandTemplate | None:
    """Reads and checks `command=`. Returns None for a run of the built-in cells.

    `matrix` holds the sweep's axes and the command line's, and `configs` the files of `ds_config=`. Raises
    UsageError if the command conflicts with another setting, has an unknown placeholder, or copies files that are
    missing or too large.
    """
    command = settings.command
    _check_other_settings(settings, matrix)
    if command is None:
        return None

    command = command_launchers.with_its_launcher(command)
    as_typed = command
    command = command_launchers.with_the_cells_configs(command, configs)
    custom_names = [name for name in matrix if name not in axes.OF_A_COMMAND and not options.is_option(name)]
    custom_axes = {name: _parse_values(name, matrix[name]) for name in custom_names}
    texts = _template_texts(command)
    placeholders = [*axes.OF_A_COMMAND, *_CELL_PLACEHOLDERS, *templates.OF_THE_RANK, templates.ACCELERATE_CONFIG]
    if command.config:
        placeholders.append("config")
    _check_axis_names(custom_axes, placeholders)
    _check_placeholders(texts, [*placeholders, *custom_axes])
    uses = _used_placeholders(texts)
    if command.config and "config" not in uses:
        raise UsageError("command.config never reaches the job. Write {{config}} in the command.")
    if templates.ACCELERATE_CONFIG in uses:
        uses.add("ds_config")
    if command.resume and "resume_step" not in uses:
        raise UsageError(
            "command.resume must continue from a checkpoint of the step {{resume_step}}, which is half of steps. Write "
            "that in the command, as in --save_steps {{resume_step}}."
        )
    _check_log_options(command)

    stamps = [
        (str(name), path.stat().st_size, path.stat().st_mtime_ns) for name, path in files_to_copy(command).items()
    ]
    job = PlannedCommand(
        **command.model_dump(),
        folder=str(Path.cwd()),
        uses=sorted(uses),
        digest=digest([texts, stamps]),
        cut_short=steps_are_set,
    )
    return CommandTemplate(job, custom_axes, _half_precision(as_typed, texts.values()))


def _check_other_settings(settings: Settings, matrix: Mapping[str, Any]) -> None:
    default_scenario = "command" if settings.command else "train"
    scenarios = _parse_values("scenario", matrix.get("scenario", default_scenario))
    if settings.command is None:
        if "command" in scenarios:
            raise UsageError("scenario=command needs a command. Add command='python train.py ...'.")
        return
    if scenarios != ["command"]:
        raise UsageError("A run with command= has no other scenario. Leave matrix.scenario out, or use another sweep.")
    if not settings.command.probes and (settings.timing.enabled or settings.command.resume):
        setting = "command.resume" if settings.command.resume else "timing.enabled"
        raise UsageError(f"{setting} needs the probes. Leave out that, or command.probes=false.")
    if settings.data:
        raise UsageError("data= never reaches your own command, which reads its own. Leave it out.")


def _template_texts(command: CommandSettings) -> dict[str, str]:
    """Returns each text that may hold placeholders, by what an error message calls it."""
    texts = {
        "the command": command.run,
        "command.prepare": command.prepare or "",
        "command.metrics": command.metrics or "",
    }
    if command.resume:
        texts["command.resume"] = command.resume
    if command.config:
        texts[command.config] = Document.load(Path(command.config).expanduser()).text
    return texts


def _check_axis_names(custom_axes: Iterable[str], placeholders: Collection[str]) -> None:
    for name in custom_axes:
        if name in placeholders or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UsageError(
                f"{name} cannot name an axis of your own. Use letters, digits and _, and no placeholder's name."
            )


def _half_precision(command: CommandSettings, texts: Iterable[str]) -> str | None:
    """Finds the half precision, if any, that the command or a file that it names turns on."""
    searches = [(_HALF_BY_OPTION, text) for text in texts]
    for path in command_files.input_files(command):
        if path.suffix == ".py":
            searches.append((_HALF_IN_PYTHON, command_files.read_text(path)))
        elif path.suffix in (".sh", ".yaml", ".yml", ".json"):
            searches.append((_HALF_BY_OPTION, command_files.read_text(path)))
    for pattern, text in searches:
        if match := pattern.search(command_files.without_comments(text)):
            return "".join(match.groups("")).lower()
    return None


def files_to_copy(command: CommandSettings) -> dict[Path, Path]:
    """Lists the files that `command.files` copies, by their names in the job's folder.

    Raises UsageError if a path does not exist, or if the files are too large.
    """
    files = {}
    total_bytes = 0
    for entry in command.files:
        path = Path(entry).expanduser()
        if not path.exists():
            raise UsageError(f"command.files: {entry} does not exist. Check the path.")
        may_be_outside_cwd = path.is_absolute() or ".." in path.parts
        destination = Path(path.resolve().name) if may_be_outside_cwd else path
        for file in _files_in(path):
            files[destination / file.relative_to(path)] = file
            total_bytes += file.stat().st_size
            if total_bytes > _MAX_COPIED_BYTES:
                raise UsageError("command.files come to over 1 GiB. Put large data on a mount, or in the image.")
    return files


def _files_in(path: Path) -> Iterator[Path]:
    """Walks a path, leaving out run folders, and hidden files, which often hold tokens."""
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "run.json").exists():
        for child in sorted(path.iterdir()):
            links_to_folder = child.is_symlink() and child.is_dir()
            if not child.name.startswith((".", "__pycache__")) and not links_to_folder:
                yield from _files_in(child)


def _check_placeholders(texts: Mapping[str, str], known: list[str]) -> None:
    for where, text in texts.items():
        for name in templates.names(text):
            if name not in known:
                raise UsageError(
                    f"{_braced(name)} in {where} is no placeholder. Add matrix.{name}= to make it an axis, or put a "
                    f"backslash before it to keep it as text. {choose_from(name, known)}"
                )


def _used_placeholders(texts: Mapping[str, str]) -> set[str]:
    """Finds the placeholders that reach the job. Those in comments and in command.metrics do not."""
    used: set[str] = set()
    for where, text in texts.items():
        if where != "command.metrics":
            used.update(templates.names(command_files.without_comments(text)))
    return used


def _braced(name: str) -> str:
    return "{{" + name + "}}"


def _check_log_options(command: CommandSettings) -> None:
    try:
        logs.Options(command.pattern, command.series, "command.series")
    except logs.LogError as error:
        raise UsageError(str(error)) from None


def _parse_values(name: str, raw: Any) -> list[Value]:
    """Reads the distinct values of an axis that takes anything. Only whole numbers do not stay text."""
    items = raw if isinstance(raw, list) else [raw]
    if not items:
        raise UsageError(f"matrix.{name} has no values, which would leave no cells. Give at least one.")
    values: list[Value] = []
    for item in items:
        text = str(item).lower() if isinstance(item, bool) else str(item)
        values.append(int(text) if re.fullmatch(r"0|[1-9][0-9]{0,8}", text) else text)
    return list(dict.fromkeys(values))
