"""Takes out of the command line what must stay text. Hydra would read 5.10 as 5.1, and refuse `~`, `#` and `a,b`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from runner.config import interpolations
from runner.config.document import MOST_DEPTH
from runner.config.settings import LAUNCHERS
from runner.errors import UsageError
from runner.plan.axes import AXES

GROUPS = ("sweep", "stack", "launcher", "site")
_PATHS = ("out", "waivers", "data")
# Hydra's grammar would refuse their `&`, `|` and `#`, and read the `,` between two partitions as a sweep.
_SITE_TEXT = (
    *("site.nvme_path", "site.containers.base", "site.containers.repository"),
    *("site.slurm.partition", "site.slurm.account", "site.slurm.constraint"),
    *("site.k8s.context", "site.k8s.helper_image", "site.k8s.gpu_resource"),
)


@dataclass
class Overrides:
    groups: dict[str, str] = field(default_factory=dict)
    sides: dict[str, dict[str, str]] = field(default_factory=lambda: {"baseline": {}, "candidate": {}})
    matrix: dict[str, list[str]] = field(default_factory=dict)
    text: dict[str, str | list[str]] = field(default_factory=dict)
    command: dict[str, str | list[str]] = field(default_factory=dict)
    for_hydra: list[str] = field(default_factory=list)


def split(arguments: Sequence[str]) -> Overrides:
    overrides = Overrides()
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        head, _, rest = key.partition(".")
        if argument.startswith("~"):
            _check_depth(key, value)
            overrides.for_hydra.append(argument)
        elif not equals or not key:
            raise UsageError(f"'{argument}' is not an override. Write KEY=VALUE, such as +sweep=hpz or steps=20.")
        elif not value.strip() and not rest.startswith("env."):
            raise UsageError(f"{key}= has no value. If it came from a shell variable, that variable is empty.")
        elif key == "launcher" and value.lower() in LAUNCHERS:
            overrides.groups[key] = value.lower()
        elif key in GROUPS:
            overrides.groups[key] = value
        elif key in _PATHS:
            overrides.text[key] = unquote(value)
        elif key in _SITE_TEXT:
            overrides.for_hydra.append(f"++{key}={_quoted(unquote(value))}")
        elif key in ("cells", "ds_config", "matrix.ds_config"):
            overrides.text[rest or key] = several(value)
        elif key == "command":
            overrides.command["run"] = value
        elif head == "command":
            overrides.command[rest] = several(value) if rest == "files" else value
        elif (key, value.lower()) == ("scenario", "command"):
            overrides.matrix[key] = ["command"]
        elif head == "matrix" and rest:
            overrides.matrix[rest] = several(value)
        elif head in overrides.sides and rest:
            overrides.sides[head][rest] = unquote(value)
        elif key in overrides.sides and not value.startswith("{"):
            raise UsageError(f"{key}= needs a package. Write {key}.PACKAGE={value}, such as {key}.deepspeed=0.18.3.")
        elif key in AXES and key != "procs_per_node":  # which is a setting too
            raise UsageError(f"{key} is an axis, not a setting. Did you mean matrix.{key}={value}?")
        else:
            _check_depth(key, value)
            overrides.for_hydra.append(f"++{key}={value}")  # the typed settings refuse unknown keys, with a hint
    return overrides


def several(text: str) -> list[str]:
    """`[a,b]`, `a,b` or `a`. A path that exists is one value, whatever its name holds, and so is what is quoted."""
    if _exists(text):
        return [text]
    inner = re.sub(r"^\s*\[(.*)\]\s*$", r"\1", text, flags=re.DOTALL)
    parts = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]*?)\s*(?:,|$)""", inner)
    return [unquote(part) for part in parts if part]


def unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _check_depth(key: str, value: str) -> None:
    """Hydra's parser recurses, once for each part of the key and for each bracket outside quotes."""
    interpolations.check_text(value, f"{key:.60}=")
    depth = deepest = key.count(".") + key.count("[")
    for token in re.findall(r"""'[^']*'|"[^"]*"|[][{}()]""", value):
        if token in ("[", "{", "("):
            depth += 1
        elif token in ("]", "}", ")"):
            depth -= 1
        deepest = max(deepest, depth)
    if deepest > MOST_DEPTH:
        raise UsageError(f"{key:.60}= nests deeper than the limit of {MOST_DEPTH}. Check its brackets and dots.")


def _quoted(text: str) -> str:
    return text if text == "null" else QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def _exists(text: str) -> bool:
    try:
        return Path(text).expanduser().exists()
    except (OSError, RuntimeError):
        return False
