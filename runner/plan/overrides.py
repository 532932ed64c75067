"""Sorts the command line's overrides into those for Hydra and those that must stay text.

Hydra would read 5.10 as 5.1, and refuse `~`, `#` and `a,b`.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from runner.config import interpolations
from runner.config.document import MAX_DEPTH
from runner.config.settings import LAUNCHERS
from runner.errors import UsageError
from runner.plan import axes, options

GROUPS = ("sweep", "stack", "launcher", "site")
_PATH_SETTINGS = ("out", "waivers", "data")
# Hydra's grammar would refuse their `&`, `|` and `#`, and read the `,` between two partitions as a sweep.
_SITE_TEXT_SETTINGS = (
    *("site.nvme_path", "site.containers.base", "site.containers.repository"),
    *("site.slurm.partition", "site.slurm.account", "site.slurm.constraint"),
    *("site.k8s.context", "site.k8s.helper_image", "site.k8s.gpu_resource"),
)


@dataclass
class Overrides:
    """The command line's KEY=VALUE arguments, by what reads them.

    Attributes:
        groups: The file that is chosen in each config group, such as `sweep`.
        sides: The keys under `baseline.` and under `candidate.`.
        matrix: The values of each `matrix.AXIS=`.
        text: Top-level settings that hold paths or patterns.
        command: The keys under `command.`.
        series: The keys under `command.series.`.
        for_hydra: All the rest, in Hydra's syntax.
    """

    groups: dict[str, str] = field(default_factory=dict)
    sides: dict[str, dict[str, str]] = field(default_factory=lambda: {"baseline": {}, "candidate": {}})
    matrix: dict[str, list[str]] = field(default_factory=dict)
    text: dict[str, str | list[str]] = field(default_factory=dict)
    command: dict[str, str | list[str]] = field(default_factory=dict)
    series: dict[str, str] = field(default_factory=dict)
    for_hydra: list[str] = field(default_factory=list)


def split(arguments: Sequence[str]) -> Overrides:
    """Sorts the arguments. Raises UsageError for one that is not a well-formed override."""
    overrides = Overrides()
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        section, _, subkey = key.partition(".")
        if argument.startswith("~"):
            _check_depth(key, value)
            overrides.for_hydra.append(argument)
        elif not equals or not key:
            raise UsageError(f"'{argument}' is not an override. Write KEY=VALUE, such as +sweep=hpz or steps=20.")
        elif not value.strip() and not subkey.startswith("env."):
            raise UsageError(f"{key}= has no value. If it came from a shell variable, that variable is empty.")
        elif key == "launcher" and value.lower() in LAUNCHERS:
            overrides.groups[key] = value.lower()
        elif key in GROUPS:
            overrides.groups[key] = value
        elif key in _PATH_SETTINGS:
            overrides.text[key] = unquote(value)
        elif key in _SITE_TEXT_SETTINGS:
            overrides.for_hydra.append(f"++{key}={_quote_for_hydra(unquote(value))}")
        elif key in ("cells", "ds_config", "matrix.ds_config"):
            overrides.text[key.removeprefix("matrix.")] = split_values(value)
        elif key == "command":
            overrides.command["run"] = value
        elif key.startswith("command.series."):
            overrides.series[key.removeprefix("command.series.")] = unquote(value)
        elif section == "command":
            overrides.command[subkey] = split_values(value) if subkey == "files" else value
        elif key == "scenario" and value.lower() == "command":
            overrides.matrix[key] = ["command"]
        elif section == "matrix" and options.is_option(subkey):
            overrides.matrix[subkey] = _split_option_values(value)
        elif section == "matrix" and subkey:
            overrides.matrix[subkey] = split_values(value)
        elif section in overrides.sides and subkey:
            overrides.sides[section][subkey] = unquote(value)
        elif key in overrides.sides and not value.startswith("{"):
            raise UsageError(f"{key}= needs a package. Write {key}.PACKAGE={value}, such as {key}.deepspeed=0.18.3.")
        elif options.is_option(key) or (key in axes.BUILT_IN and key != "procs_per_node"):  # that is a setting too
            raise UsageError(f"{key} is an axis, not a setting. Did you mean matrix.{key}={value}?")
        else:
            _check_depth(key, value)
            overrides.for_hydra.append(f"++{key}={value}")  # the typed settings refuse unknown keys, with a hint
    return overrides


def split_values(text: str) -> list[str]:
    """Splits `[a,b]`, `a,b` or `a` into values. Quoted text is one value, and so is a path that exists."""
    if _exists(text):
        return [text]
    inner = re.sub(r"^\s*\[(.*)\]\s*$", r"\1", text, flags=re.DOTALL)
    parts = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]*?)\s*(?:,|$)""", inner)
    return [unquote(part) for part in parts if part]


def _split_option_values(text: str) -> list[str]:
    """As `split_values`, except that a value may itself be a list or a mapping, in JSON: `[[0.9, 0.99]]`."""
    with contextlib.suppress(ValueError, RecursionError):
        decoded = json.loads(text)
        return [json.dumps(value) for value in (decoded if isinstance(decoded, list) else [decoded])]
    return split_values(text)


def unquote(text: str) -> str:
    """Removes one pair of matching quotes from around the text."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def _check_depth(key: str, value: str) -> None:
    """Refuses deep nesting. Hydra's parser recurses for each part of the key and each bracket outside quotes."""
    interpolations.check_text(value, f"{key:.60}=")
    depth = deepest = key.count(".") + key.count("[")
    for token in re.findall(r"""'[^']*'|"[^"]*"|[][{}()]""", value):
        if token in ("[", "{", "("):
            depth += 1
        elif token in ("]", "}", ")"):
            depth -= 1
        deepest = max(deepest, depth)
    if deepest > MAX_DEPTH:
        raise UsageError(f"{key:.60}= nests deeper than the limit of {MAX_DEPTH}. Check its brackets and dots.")


def _quote_for_hydra(text: str) -> str:
    if text == "null":
        return text
    without_interpolation = text.replace("${", "\\${")
    return QuotedString(without_interpolation, Quote.single).with_quotes()


def _exists(text: str) -> bool:
    try:
        return Path(text).expanduser().exists()
    except (OSError, RuntimeError):
        return False
