"""A log's entries as columns, under the names that the log gives them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import LogError
from .names import LABELS
from .options import Options

Entry = tuple[int | None, Mapping[str, Any]]  # its line, if the format has lines, and its values by name

EMPTY = ("", "-", "n/a", "na", "#n/a", "null", "none")
NAME_COLUMNS = ("key", "metric", "name", "tag")  # of a long table, which has one row for each value
LAST_STEP = 10**12
MAX_ROWS = 2_000_000
TOO_MANY_ROWS = f"it has more rows than the limit of {MAX_ROWS:,}. Cut it short"

_MAX_NAMES = 10_000
_MAX_GROUPS = 100


class Column(NamedTuple):
    """One series. Its rows ascend, and those in which it has no value are left out."""

    rows: Sequence[int]
    values: Sequence[float]


@dataclass
class Table:
    """All that a format has read of one log."""

    length: int = 0
    columns: dict[str, Column] = field(default_factory=dict)  # the series that have a meaning
    labels: dict[str, dict[int, str]] = field(default_factory=dict)  # the run, rank and split, by row
    other_names: list[str] = field(default_factory=list)  # of series that have no meaning to us


def from_entries(entries: Iterable[Entry], options: Options) -> Table:
    """Raises `LogError`, naming the line, for a measure's value that is not a number."""
    lines: list[int | None] = []
    known: dict[str, tuple[list[int], list[Any]]] = {}
    others: dict[str, bool] = {}  # whether it holds numbers
    for row, (line, fields) in enumerate(entries):
        lines.append(line)
        for name, value in fields.items():
            column = known.get(name)
            if column is None:
                if others.get(name):
                    continue
                if not options.meaning(name):
                    if len(others) < _MAX_NAMES:
                        others[name] = _is_a_number(value)
                    continue
                column = known[name] = ([], [])
            column[0].append(row)
            column[1].append(value)
            if len(column[0]) > MAX_ROWS:
                raise LogError(TOO_MANY_ROWS)

    table = Table(len(lines), other_names=[name for name, has_numbers in others.items() if has_numbers])
    for name, (rows, values) in known.items():
        found = options.meaning(name)
        if found and found.measure in LABELS:
            texts = {row: _label(value) for row, value in zip(rows, values, strict=True)}
            table.labels[found.measure] = texts | table.labels.get(found.measure, {})
        elif found:
            _add_numbers(table, name, found.measure, rows, values, lines)
    return table


def _label(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _is_a_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return not isinstance(value, bool)


def _add_numbers(
    table: Table, name: str, measure: str, rows: list[int], values: list[Any], lines: list[int | None]
) -> None:
    try:
        table.columns[name] = Column(rows, array("d", map(float, values)))
        return
    except (TypeError, ValueError):
        pass  # some are empty, or are no numbers
    if measure == "lr" and any(isinstance(value, list) for value in values):
        _add_parameter_groups(table, name, rows, values, lines)
        return
    numbers = {}
    for row, value in zip(rows, values, strict=True):
        if _is_a_number(value):
            numbers[row] = float(value)
        elif str(value).lower() in EMPTY or isinstance(value, (dict, list)):
            continue
        elif is_optional(measure):
            table.other_names.append(name)
            return
        else:
            where = "" if lines[row] is None else f"on line {lines[row]}, "
            raise LogError(f"{where}its {name[:80]} {str(value)[:40]!r} is not a number")
    if numbers:
        table.columns[name] = Column(list(numbers), array("d", numbers.values()))


def _add_parameter_groups(table: Table, name: str, rows: list[int], values: list[Any], lines: list[int | None]) -> None:
    """A scheduler gives its learning rates as a list."""
    lists = [value if isinstance(value, list) else [value] for value in values]
    for group in range(min(_MAX_GROUPS, max(map(len, lists)))):
        rates = [rates[group] if group < len(rates) else None for rates in lists]
        _add_numbers(table, f"lr {group + 1}" if group else name, "lr.group", rows, rates, lines)


def is_optional(measure: str) -> bool:
    """Whether a series that seems to be this measure, but holds text such as `12 GiB`, is only left unjudged."""
    return measure.startswith(("logged_", "lr"))
