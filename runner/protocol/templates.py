"""Fills `{{name}}` into the user's command and config file, so that each value stays one piece of text."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Mapping

# Known only once a rank has started.
OF_THE_RANK = ("output_dir", "world_size", "rank", "local_rank", "node_rank", "master_addr", "master_port")
_PLACEHOLDER = re.compile(r"(\\?)(\{\{\s*(\w+)\s*\}\})")
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|(["'])""", re.DOTALL)


def names(text: str) -> list[str]:
    return [name for escaped, _, name in _PLACEHOLDER.findall(text) if not escaped]


def fill(text: str, values: Mapping[str, str], quote: Callable[[str, str], str] = lambda value, _: value) -> str:
    """`quote` is given a value, and the text before it."""
    return _PLACEHOLDER.sub(lambda one: one[2] if one[1] else quote(values[one[3]], text[: one.start()]), text)


def for_a_shell(value: str, before: str) -> str:
    inside = {'"': re.sub(r'["$`\\]', r"\\\g<0>", value), "'": value.replace("'", "'\\''")}
    return inside.get(_open_quote(before), shlex.quote(value))


def for_yaml_or_json(value: str, before: str) -> str:
    value = re.sub(r"^(-?[0-9]+)([eE][-+][0-9]+)$", r"\1.0\2", value)  # YAML 1.1 reads 1e-4 as text
    quoted = json.dumps(value, ensure_ascii=False)
    inside = {'"': quoted[1:-1], "'": value.replace("'", "''")}
    return inside.get(
        _open_quote(before.rpartition("\n")[2]), value if re.fullmatch(r"[\w./+-][\w./+ @=~()-]*", value) else quoted
    )


def _open_quote(before: str) -> str:
    return next((match[1] for match in _QUOTED.finditer(before) if match[1]), "")
