"""Fits a command that is pasted as it runs in production: it may start its own ranks, and name its own config."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from runner.config.settings import CommandSettings
from runner.dsconfig.reader import UserConfig
from runner.plan import command_files
from runner.protocol import templates
from runner.protocol.templates import ACCELERATE_CONFIG

_STARTS_RANKS = re.compile(
    r"(?<![\w-])(torchrun|torch\.distributed\.(run|launch)|accelerate[ -]+launch|accelerate\.commands\.launch"
    r"|(llamafactory-cli|lmf|axolotl) +train|trl +(sft|dpo|grpo|kto|rloo|reward))\s"
    r"|(^|[;&|(]|\bexec\s)\s*(\w+=\S*\s+)*(\S*/)?deepspeed\s",  # which is also the name of an option and a package
    re.MULTILINE,
)
_ACCELERATE_OPTION = r"(accelerate[ -]+launch\s(?:[^;&|]*?\s)?--config[_-]file[ =]\s*)"
_WORD = re.compile(r""""[^"\n]*"|'[^'\n]*'|[^\s"'<>|&;()=]+""")


def with_its_launcher(command: CommandSettings) -> CommandSettings:
    """Runs a command that starts its own ranks once on each node, unless `command.per` says otherwise."""
    if "per" in command.model_fields_set:
        return command
    scripts = [command_files.read_text(path) for path in command_files.input_files(command) if path.suffix == ".sh"]
    starts_ranks = any(_STARTS_RANKS.search(command_files.without_comments(text)) for text in (command.run, *scripts))
    return command.model_copy(update={"per": "node"}) if starts_ranks else command


def has_an_accelerate_config(line: str) -> bool:
    """Whether the command line has `accelerate launch --config_file`."""
    return re.search(_ACCELERATE_OPTION, line) is not None


def named_accelerate_config(command: CommandSettings) -> str | None:
    """The file after `accelerate launch --config_file`, if it exists and uses DeepSpeed."""
    match = re.search(f"{_ACCELERATE_OPTION}({_WORD.pattern})", command.run)
    path = _file_named_by(match[2]) if match else None
    return str(path) if path and re.search(r"(?i)distributed_type\W+deepspeed", command_files.read_text(path)) else None


def with_the_cells_configs(command: CommandSettings, configs: Collection[UserConfig]) -> CommandSettings:
    """Where the command names a file of `ds_config=` by its path, it gets each cell's version of that file."""
    placeholders = {}
    for config in configs:
        placeholders[config.path.resolve()] = "ds_config"
        if config.accelerate:
            placeholders[config.accelerate.path.resolve()] = ACCELERATE_CONFIG

    def placeholder_for(match: re.Match[str]) -> str:
        path = _file_named_by(match[0])
        name = placeholders.get(path.resolve()) if path else None
        return "{{" + name + "}}" if name else match[0]

    def rewritten(line: str) -> str:
        line = re.sub(_ACCELERATE_OPTION + r"\{\{\s*ds_config\s*\}\}", r"\1{{" + ACCELERATE_CONFIG + "}}", line)
        has_a_placeholder = not {"ds_config", ACCELERATE_CONFIG}.isdisjoint(templates.names(line))
        return line if has_a_placeholder else _WORD.sub(placeholder_for, line)

    return command.model_copy(
        update={"run": rewritten(command.run), "resume": command.resume and rewritten(command.resume)}
    )


def _file_named_by(word: str) -> Path | None:
    """It uses os.path, since pathlib raises for a word that cannot be a path."""
    name = os.path.expanduser(word.strip("\"'"))  # noqa: PTH111
    return Path(name) if "\0" not in name and os.path.isfile(name) else None  # noqa: PTH113
