"""CSV, as spreadsheets and trackers write it, such as W&B's history and Lightning's or NeMo's metrics.csv."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import LogError, NoLossError
from ..log_file import LogFile
from ..names import COUNTERS, LABELS, meaning
from ..options import CsvLayout
from ..table import EMPTY, MAX_ROWS, NAME_COLUMNS, TOO_MANY_ROWS, Entry, Table, is_optional
from .base import LogFormat

_DELIMITERS = ";\t,|"
_LINES_BEFORE_THE_HEADER = 20
_LARGE_BYTES = 1 << 18
_PLAIN_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")


class _Header(NamedTuple):
    delimiter: str
    lines_before: int
    names: list[str]


class CsvTable(LogFormat):
    """A wide table with a column for each series, or a long one with columns for a name and a value."""

    order = 50
    may_drop_nans = True
    file_names = ("*.csv",)
    preference = 40

    def recognises(self, file: LogFile) -> bool:
        if file.suffix in (".csv", ".tsv"):
            return True
        if file.is_printed or "{" in file.head[:10_000] or (header := _find_header(file)) is None:
            return False
        return len(header.names) > 1 and not any(re.search(r"[\s:=]-?\d+\.\d", name) for name in header.names)

    def table(self, files: list[LogFile]) -> Table:
        return _large_table(files[0]) or super().table(files)

    def entries(self, file: LogFile) -> Iterator[Entry]:
        header, body, first_line = _parse(file)
        rows = []
        for line, cells in enumerate(body, start=first_line):
            if cells == header or not any(cells):
                continue
            if any(cells[len(header) :]):
                raise LogError(
                    f"line {line} has more cells than the header. Save it with semicolons, or with decimal points"
                )
            rows.append((line, cells))
        named = list(_by_name(_with_the_series_named(header, file), rows))
        measures = {name: file.options.measure(name) for name in {name for _, texts in named for name in texts}}
        numeric = {name for name, measure in measures.items() if measure and measure not in LABELS}
        measured = {name for name in numeric if measures[name] != "step" and not is_optional(measures[name])}
        decimal_commas = _has_decimal_commas([texts[name] for _, texts in named for name in measured & texts.keys()])
        for line, texts in named:
            numbers = {name: _number(texts[name], measures[name], decimal_commas, line) for name in numeric & {*texts}}
            yield line, texts | numbers


def _large_table(file: LogFile) -> Table | None:
    """A large wide table of plain numbers, by the caller's faster reader. None for any other."""
    read_numbers = file.options.read_numbers
    if read_numbers is None or not file.path.is_file() or file.path.stat().st_size < _LARGE_BYTES:
        return None
    file.check_size()
    header = _find_header(file)
    if header is None or len(set(header.names)) < len(header.names) or "value" in map(str.lower, header.names):
        return None
    measures = [file.options.measure(name) for name in header.names]
    if not set(measures).isdisjoint(LABELS):
        return None
    wanted = [column for column, measure in enumerate(measures) if measure]
    of_steps = [column for column in wanted if measures[column] == "step"]
    columns = read_numbers(
        CsvLayout(file.path, header.delimiter, header.lines_before + 1, len(measures), wanted, of_steps)
    )
    if not columns:
        return None
    if any(measures[index] == "step" and not _is_plain(column.values) for index, column in columns.items()):
        return None
    length = max(column.rows[-1] for column in columns.values()) + 1
    if length > MAX_ROWS:
        raise LogError(TOO_MANY_ROWS)
    others = [name for name, measure in zip(header.names, measures, strict=True) if name and not measure]
    return Table(length, {header.names[index]: column for index, column in columns.items()}, other_names=others)


def _is_plain(steps: Sequence[float]) -> bool:
    """With points between the thousands, no step of a long log would read as 1000 or more."""
    return steps[-1] >= 1000


def _with_the_series_named(header: list[str], file: LogFile) -> list[str]:
    """TensorBoard exports one series as `Value`, and names it in the file's name."""
    lower = [name.lower() for name in header]
    tag = file.path.stem.rpartition("tag-")[2]
    if "value" in lower and set(lower).isdisjoint(NAME_COLUMNS) and meaning(tag):
        return [tag if name.lower() == "value" else name for name in header]
    for name in header:
        if header.count(name) > 1 and file.options.measure(name) not in ("", *COUNTERS):
            raise LogError(f"two of its columns are named {name}. Keep one")
    return header


def _by_name(header: list[str], rows: list[tuple[int, list[str]]]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's cells that are not empty. In a long table, the value gets the name that stands beside it."""
    by_lower = {name.lower(): name for name in header}
    name_column = next((by_lower[name] for name in NAME_COLUMNS if name in by_lower and "value" in by_lower), None)
    for line, cells in rows:
        texts = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell.lower() not in EMPTY}
        if name_column:
            name = texts.pop(name_column, None)
            value = texts.pop(by_lower["value"], None)
            if name and value:
                texts[name] = value
        yield line, texts


def _parse(file: LogFile) -> tuple[list[str], list[list[str]], int]:
    """The header, the rows below it, and the line number of the first of those."""
    text = file.text
    found = _find_header(file)
    if found is None:
        first = next((line for line in text[:10_000].splitlines() if line.strip()), "")[:120]
        raise NoLossError(f"it has no header with a column named like loss or step. It begins: {first}")
    lines = itertools.islice(io.StringIO(text), found.lines_before, None)
    reader = csv.reader(lines, delimiter=found.delimiter, skipinitialspace=True)
    try:
        header, *body = ([cell.strip() for cell in cells] for cells in reader)
    except csv.Error as error:
        raise LogError(f"line {found.lines_before + reader.line_num} is not CSV ({error})") from None
    return header, body, found.lines_before + 2


def _find_header(file: LogFile) -> _Header | None:
    """The line with the most measures, and then the most names, so that a title which reads `loss` is not taken."""
    candidates = []
    for number, line in enumerate(file.head.split("\n", _LINES_BEFORE_THE_HEADER)[:_LINES_BEFORE_THE_HEADER]):
        for delimiter in _DELIMITERS:
            names = [name.strip(' "') for name in line.split(delimiter)]
            measures = {file.options.measure(name) for name in names if len(name) < 300} - {"", *LABELS}
            could_be_names = len(names) > 1 and all(re.match(r"[^\W\d]|$", name) for name in names) and any(names)
            if measures or (could_be_names and file.suffix in (".csv", ".tsv")):
                candidates.append(((len(measures), len(names), -number), _Header(delimiter, number, names)))
    return max(candidates)[1] if candidates else None


def _has_decimal_commas(cells: list[str]) -> bool:
    last_marks = {"," if cell.rfind(",") > cell.rfind(".") else "." for cell in cells if "," in cell or "." in cell}
    if len(last_marks) > 1:
        raise LogError("some of its numbers have a decimal comma and others a point. Use one or the other")
    return last_marks == {","}


def _number(cell: str, measure: str, decimal_commas: bool, line: int) -> float | str:
    """A cell of an optional measure that is no number is returned as it is."""
    if cell.isdecimal() or (measure != "step" and not decimal_commas and _PLAIN_NUMBER.fullmatch(cell)):
        return float(cell)
    text = re.sub(r"[\s']", "", cell).replace("\N{MINUS SIGN}", "-")
    if measure == "step" and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        decimal_mark = "," if decimal_commas else "."
        if text[-4] == decimal_mark and text.endswith("000") and len(text) < 8:
            raise LogError(
                f"the step {cell} on line {line} could be thousands or a decimal. Save steps as plain numbers"
            )
        text = re.sub(r"[.,]", "", text)
    elif measure in COUNTERS:
        text = text.replace(",", ".")
    elif decimal_commas:
        text = text.replace(".", "").replace(",", ".")
    else:
        text = text.replace(",", "")
    try:
        return float(text)
    except ValueError:
        if is_optional(measure):
            return cell
        raise LogError(
            f"its {measure} {cell[:40]!r} on line {line} is not a number. Mend or remove that line"
        ) from None
