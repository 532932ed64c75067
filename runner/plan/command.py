"""Plans the user's own command: its placeholders, its own axes, and which axes reach it at all."""

from __future__ import annotations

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
from runner.errors import UsageError, choose_from, nearest
from runner.formatting import slug
from runner.plan import axes, command_files
from runner.plan.axes import Value
from runner.plan.cells import Cell, PlannedCommand
from runner.plan.covering import Point
from runner.plan.matrix import check_size
from runner.protocol import templates

_MOST_COPIED = 1 << 30
_OF_THE_LAUNCH = ("nodes", "procs_per_node", "scenario")
_IN_THE_CONFIG = (
    "zero_stage",
    "offload",
    "hpz",
    "quantize",
    "precision",
    "grad_accum",
    "clipping",
    "ds_config",
)
_CHANGE_NO_RESULT = ("zero_stage", "offload", "hpz", "quantize")
_OF_THE_CELL = ("steps", "seed", "seq_len", "micro_batch", "global_batch", "max_grad_norm", "bf16", "fp16")
# How a command line or a config file turns half precision on, and how a Python script does.
_HALF_BY_OPTION = re.compile(
    r"""--(bf16|fp16)(?=$|["']|\s+(?!false|no\b|0|\{\{)|=(?:true|1))|\b(bf16|fp16)["']?\s*:\s*true"""
    r"""|mixed[-_]precision["']?[\s=:]+["']?(bf16|fp16)""",
    re.IGNORECASE,
)
_HALF_IN_PYTHON = re.compile(r"""\b(bf16|fp16)\s*=\s*True|mixed_precision\s*=\s*["'](bf16|fp16)""")


@dataclass(frozen=True)
class Template:
    job: PlannedCommand
    own_axes: dict[str, list[Value]]
    precision: str | None  # the half precision that the command turns on by itself

    @property
    def reached(self) -> list[str]:
        """The axes that can make a difference to the job."""
        uses = {*self.job.uses, *_OF_THE_LAUNCH}
        uses |= {*_IN_THE_CONFIG} if "ds_config" in uses else set()
        uses |= {"precision"} if uses & {"bf16", "fp16"} else set()
        uses |= {"scaling"} if uses & {"micro_batch", "global_batch"} else set()
        return [name for name in (*axes.AXES, *self.own_axes) if name in uses]

    def check(self, named: Collection[str]) -> None:
        for name in sorted({*named, *self.own_axes} - {*self.reached}):
            cure = (
                f"Write {{{{{'ds_config' if name in _IN_THE_CONFIG else name}}}}} in the command or in command.config"
            )
            if name in self.own_axes and (close := nearest(name, list(axes.AXES))):
                cure += f", or rename it to {close}"
            raise UsageError(f"The axis {name} never reaches the job, so it would test nothing. {cure}.")

    def spread(self, points: list[Point]) -> dict[str, Point]:
        """By id, each point with each combination of the user's own axes."""
        check_size(len(points) * math.prod(map(len, self.own_axes.values())))
        rows = [dict(zip(self.own_axes, row, strict=True)) for row in itertools.product(*self.own_axes.values())]
        return {
            self._label(whole): whole
            for point in points
            for row in rows
            if (whole := point | row | {"scenario": "command"})
        }

    def fitted(self, cell: Cell) -> Cell:
        reference_group = self._label(cell.axes, without=_CHANGE_NO_RESULT)
        return cell.model_copy(
            update={"id": self._label(cell.axes), "reference_group": reference_group, "shown": self.reached}
        )

    def control(self, members: list[Cell]) -> Point:
        """At a stage that the user asked for, since their script may work at no other."""
        plainest = max(members, key=lambda cell: (cell.axes["zero_stage"], cell.axes["offload"] == "none"))
        unswept = len({(cell.axes["hpz"], cell.axes["quantize"]) for cell in members}) == 1
        return plainest.axes | ({} if unswept else {"hpz": 1, "quantize": "none"})

    def _label(self, point: Point, without: Collection[str] = ()) -> str:
        names = [name for name in self.reached if name in axes.AXES and name not in ("scenario", *without)]
        own = [f"{name}_{slug(str(point[name]).replace('.', 'p'))}" for name in self.own_axes]
        return "-".join(["command", axes.label(point, names), *own])


def read(settings: Settings, matrix: Mapping[str, Any]) -> Template | None:
    """`matrix` holds the sweep's axes and the command line's."""
    command, scenarios = (
        settings.command,
        _values("scenario", matrix.get("scenario", "command" * bool(settings.command) or "train")),
    )
    if command is None:
        if "command" in scenarios:
            raise UsageError("scenario=command needs a command. Add command='python train.py ...'.")
        return None
    if scenarios != ["command"]:
        raise UsageError("A run with command= has no other scenario. Leave matrix.scenario out, or use another sweep.")
    if settings.timing.enabled:
        raise UsageError("Your own command cannot be timed. Set timing.enabled=false.")
    if settings.data:
        raise UsageError("data= never reaches your own command, which reads its own. Leave it out.")
    own = {name: _values(name, values) for name, values in matrix.items() if name not in axes.AXES}
    texts = {
        "the command": command.run,
        "command.prepare": command.prepare or "",
        "command.metrics": command.metrics or "",
    }
    if command.config:
        texts[command.config] = Document.load(Path(command.config).expanduser()).text
    known = [*axes.AXES, *_OF_THE_CELL, *templates.OF_THE_RANK, *["config"] * bool(command.config)]
    if taken := [name for name in own if name in known or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)]:
        raise UsageError(
            f"{taken[0]} cannot name an axis of your own. Use letters, digits and _, and no placeholder's name."
        )
    uses = _placeholders(texts, [*known, *own])
    if command.config and "config" not in uses:
        raise UsageError("command.config never reaches the job. Write {{config}} in the command.")
    _check_pattern(command.pattern)
    stamps = [(str(name), path.stat().st_size, path.stat().st_mtime_ns) for name, path in copied(command).items()]
    job = PlannedCommand(
        **command.model_dump(), folder=str(Path.cwd()), uses=sorted(uses), digest=digest([texts, stamps])
    )
    return Template(job, own, _half_precision(command, texts.values()))


def _half_precision(command: CommandSettings, texts: Iterable[str]) -> str | None:
    searches = [(_HALF_BY_OPTION, text) for text in texts]
    for path in command_files.named(command):
        if path.suffix == ".py":
            searches.append((_HALF_IN_PYTHON, command_files.text_of(path)))
        elif path.suffix in (".sh", ".yaml", ".yml", ".json"):
            searches.append((_HALF_BY_OPTION, command_files.text_of(path)))
    for pattern, text in searches:
        if match := pattern.search(_without_comments(text)):
            return "".join(match.groups("")).lower()
    return None


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def copied(command: CommandSettings) -> dict[Path, Path]:
    """By its name in the job's folder, each file of `command.files`."""
    files, size = {}, 0
    for given in command.files:
        path = Path(given).expanduser()
        if not path.exists():
            raise UsageError(f"command.files: {given} does not exist. Check the path.")
        name = Path(path.resolve().name) if path.is_absolute() or ".." in path.parts else path
        for file in _files_in(path):
            files[name / file.relative_to(path)], size = file, size + file.stat().st_size
            if size > _MOST_COPIED:
                raise UsageError("command.files come to over 1 GiB. Put large data on a mount, or in the image.")
    return files


def _files_in(path: Path) -> Iterator[Path]:
    """Not hidden files, which often hold tokens, nor the folders of runs."""
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "run.json").exists():
        for inner in sorted(path.iterdir()):
            if not inner.name.startswith((".", "__pycache__")) and not (inner.is_symlink() and inner.is_dir()):
                yield from _files_in(inner)


def _placeholders(texts: Mapping[str, str], known: list[str]) -> set[str]:
    for where, text in texts.items():
        for name in templates.names(text):
            if name not in known:
                raise UsageError(
                    f"{{{{{name}}}}} in {where} is no placeholder. Add matrix.{name}= to make it an axis, or put a "
                    f"backslash before it to keep it as text. {choose_from(name, known)}"
                )
    reaching = (_without_comments(text) for where, text in texts.items() if where != "command.metrics")
    return {name for text in reaching for name in templates.names(text)}


def _check_pattern(pattern: str | None) -> None:
    try:
        logs.compiled(pattern)
    except logs.LogError as error:
        raise UsageError(str(error)) from None


def _values(name: str, given: Any) -> list[Value]:
    texts = [
        str(one).lower() if isinstance(one, bool) else str(one)
        for one in (given if isinstance(given, list) else [given])
    ]
    if not texts:
        raise UsageError(f"matrix.{name} has no values, which would leave no cells. Give at least one.")
    return list(dict.fromkeys(int(text) if re.fullmatch(r"0|[1-9][0-9]{0,8}", text) else text for text in texts))
