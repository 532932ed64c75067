"""Fills `{{name}}` into the user's command and config file, so that each value stays one piece of text."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Mapping

# Known only once a rank has started.
OF_THE_RANK = ("output_dir", "world_size", "rank", "local_rank", "node_rank", "master_addr", "master_port")
ACCELERATE_CONFIG = "accelerate_config"
OUTPUT_FOLDER = "{{output_dir}}"  # as reports name it, since each run has its own
_PLACEHOLDER = re.compile(r"(\\?)(\{\{\s*(\w+)\s*\}\})")
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|(["'])""", re.DOTALL)


def names(text: str) -> list[str]:
    """The names of the placeholders in a text."""
    return [name for escaped, _, name in _PLACEHOLDER.findall(text) if not escaped]


def fill(text: str, values: Mapping[str, str], quote: Callable[[str, str], str] = lambda value, _: value) -> str:
    """Replaces each placeholder with its value. `quote` is given the value, and the text before it."""

    def value_for(match: re.Match[str]) -> str:
        backslash, placeholder, name = match.groups()
        return placeholder if backslash else quote(values[name], text[: match.start()])

    return _PLACEHOLDER.sub(value_for, text)


def for_a_shell(value: str, before: str) -> str:
    """Quotes a value for a shell, inside whatever quotes the text before it has opened."""
    inside = {'"': re.sub(r'["$`\\]', r"\\\g<0>", value), "'": value.replace("'", "'\\''")}
    return inside.get(_open_quote(before), shlex.quote(value))


def for_yaml_or_json(value: str, before: str) -> str:
    """Quotes a value for YAML or JSON, inside whatever quotes its line has opened."""
    value = re.sub(r"^(-?[0-9]+)([eE][-+][0-9]+)$", r"\1.0\2", value)  # YAML 1.1 reads 1e-4 as text
    quoted = json.dumps(value, ensure_ascii=False)
    inside = {'"': quoted[1:-1], "'": value.replace("'", "''")}
    return inside.get(
        _open_quote(before.rpartition("\n")[2]), value if re.fullmatch(r"[\w./+-][\w./+ @=~()-]*", value) else quoted
    )


def _open_quote(before: str) -> str:
    return next((match[1] for match in _QUOTED.finditer(before) if match[1]), "")
