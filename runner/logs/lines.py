"""Logs that are JSON, JSON Lines, Trainer's console lines, or any lines that a pattern matches."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .curves import LogError, Row, meaning, row_of

_MOST_DEPTH = 100
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_DICTIONARY = re.compile(r"\{[^{}]*\}")
_ENTRY = re.compile(
    r"""['"]([^'"]{1,80})['"]:\s*(?:[\w.]+\()?['"]?([-+]?(?:[0-9.][0-9.eE+-]*|nan|inf(?:inity)?))(?![a-z])""", re.I
)


def compiled(pattern: str | None) -> re.Pattern[str] | None:
    if pattern is None:
        return None
    example = r"Write one like 'step (?P<step>\d+).*loss (?P<loss>\S+)'."
    try:
        found = re.compile(pattern)
    except re.error as error:
        raise LogError(f"The pattern is no regular expression ({error}). {example}") from None
    if "loss" not in found.groupindex:
        raise LogError(f"The pattern has no group named loss. {example}")
    if unknown := [name for name in found.groupindex if not meaning(name)]:
        raise LogError(f"The pattern's group {unknown[0]} is not read. Use step, loss, grad_norm or eval_loss.")
    return found


def of_a_pattern(lines: Iterable[str], pattern: re.Pattern[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if match := pattern.search(_COLOUR.sub("", line)):
            yield _row({name: value and value.rstrip(",;") for name, value in match.groupdict().items()}, number)


def of_json(text: str) -> Iterator[Row]:
    """trainer_state.json, or a list of rows."""
    try:
        whole = _loads(text)
    except json.JSONDecodeError as error:
        cure = "Mend that line" if re.search(r"[\n\]}]", text[error.pos :].strip()) else "Was it cut short?"
        raise LogError(f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}). {cure}") from None
    rows = whole.get("log_history") if isinstance(whole, dict) else whole
    if not isinstance(rows, list):
        raise LogError("it has no log_history. Name a trainer_state.json")
    yield from (row_of(one) for one in rows if isinstance(one, dict))


def of_lines(lines: Iterable[str], strict: bool) -> Iterator[Row]:
    """Where `strict`, all is JSON Lines, and only the last line may be cut short."""
    broken = 0
    for number, line in enumerate(lines, start=1):
        if not (line := _COLOUR.sub("", line).strip()) or (strict and line.startswith(("#", "//"))):
            continue
        if broken:
            raise LogError(f"line {broken} is not JSON. Mend or remove it")
        try:
            fields = _loads(line.removesuffix(",")) if line[0] == "{" else None
        except json.JSONDecodeError:
            fields = None
        if isinstance(fields, dict):
            nested = {
                key: value
                for part in ("metrics", "data")
                if isinstance(fields.get(part), dict)
                for key, value in fields[part].items()
            }
            yield _row(fields | nested, number)
        elif printed := _DICTIONARY.findall(line):
            yield from (_row(dict(_ENTRY.findall(one)), number) for one in printed)
        elif strict:
            broken = number


def _loads(text: str) -> Any:
    try:
        if not re.search(rf"(?:[\[{{]\s*){{{_MOST_DEPTH}}}", text[:10_000]):
            return json.loads(text, parse_int=float)
    except RecursionError:
        pass
    raise LogError(f"it nests deeper than the limit of {_MOST_DEPTH}. Check that it is the right file")


def _row(fields: dict[str, Any], number: int) -> Row:
    try:
        return row_of(fields)
    except LogError as error:
        raise LogError(f"on line {number}, {error}") from None
