"""CSV, as spreadsheets and experiment trackers export it."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import LogError, NoLossError
from ..log_file import LogFile
from ..rows import EMPTY, Row, meaning, with_labels
from .base import LogFormat

_DELIMITERS = ";\t,|"
_LINES_BEFORE_THE_HEADER = 20
_NAME_COLUMNS = ("key", "metric", "name", "tag")  # of a long table, which has one row for each value


class CsvTable(LogFormat):
    """A wide table with a column for each measure, or a long one with columns for a name and a value."""

    order = 50
    file_names = ("*.csv",)
    preference = 40

    def recognises(self, file: LogFile) -> bool:
        if file.suffix in (".csv", ".tsv"):
            return True
        return not file.is_printed and "{" not in file.text[:10_000] and _find_header(file.text) is not None

    def rows(self, file: LogFile) -> Iterator[Row]:
        header, body, first_line = _parse(file.text)
        columns = _Columns(header, body, file.path.name)
        decimal_commas = _has_decimal_commas(columns.measured_cells(body))
        for line, cells in enumerate(body, start=first_line):
            if cells == header or not any(cells):
                continue
            if any(cells[len(header) :]):
                raise LogError(
                    f"line {line} has more cells than the header. Save it with semicolons, or with decimal points"
                )
            texts = columns.by_measure(cells)
            row = {measure: _number(text, measure, decimal_commas, line) for measure, text in texts.items()}
            yield with_labels(row, dict(zip(header, cells, strict=False)))


class _Header(NamedTuple):
    delimiter: str
    lines_before: int


class _Columns:
    """Which cell of a row holds which measure."""

    def __init__(self, header: list[str], body: list[list[str]], file_name: str) -> None:
        names = [name.lower() for name in header]
        self._wide = _columns_by_measure(header)
        self._long: tuple[int, int] | None = None  # the columns of the name and of the value
        self._measure_of_name: dict[str, str] = {}
        name_column = next((name for name in _NAME_COLUMNS if name in names), None)
        if name_column and "value" in names:
            self._long = names.index(name_column), names.index("value")
            self._measure_of_name = _measures_of_names(body, names.index(name_column))
        elif "loss" not in self._wide:  # TensorBoard exports one curve, and names it in the file's name
            named = meaning(file_name.rpartition(".")[0].rpartition("tag-")[2])
            if named is None or named.measure != "loss":
                raise LogError("its column Value does not say what it holds. Rename that column to loss")
            self._wide["loss"] = names.index("value")

    def by_measure(self, cells: list[str]) -> dict[str, str]:
        """A row's cells that are not empty."""
        columns = dict(self._wide)
        if self._long:
            name_column, value_column = self._long
            if name_column < len(cells) and cells[name_column] in self._measure_of_name:
                columns[self._measure_of_name[cells[name_column]]] = value_column
        texts = {measure: cells[column] for measure, column in columns.items() if column < len(cells)}
        return {measure: text for measure, text in texts.items() if text.lower() not in EMPTY}

    def measured_cells(self, body: list[list[str]]) -> list[str]:
        """Every cell that holds a value, other than the steps."""
        columns = [column for measure, column in self._wide.items() if measure != "step"]
        if self._long:
            columns.append(self._long[1])
        return [cells[column] for cells in body for column in columns if column < len(cells)]


def _parse(text: str) -> tuple[list[str], list[list[str]], int]:
    """The header, the rows below it, and the line number of the first of those."""
    found = _find_header(text)
    if found is None:
        first = next((line for line in text[:10_000].splitlines() if line.strip()), "")[:120]
        raise NoLossError(f"no column of it is named like loss or train/loss. It begins: {first}")
    lines = itertools.islice(io.StringIO(text), found.lines_before, None)
    reader = csv.reader(lines, delimiter=found.delimiter, skipinitialspace=True)
    try:
        header, *body = ([cell.strip() for cell in cells] for cells in reader)
    except csv.Error as error:
        raise LogError(f"line {found.lines_before + reader.line_num} is not CSV ({error})") from None
    return header, body, found.lines_before + 2


def _find_header(text: str) -> _Header | None:
    """The line with the most measures, and then the most names, so that a title which reads `loss` is not taken."""
    candidates = []
    for number, line in enumerate(text[:1_000_000].split("\n")[:_LINES_BEFORE_THE_HEADER]):
        for delimiter in _DELIMITERS:
            names = [name.strip(' "') for name in line.split(delimiter)]
            meanings = [meaning(name) for name in names if len(name) < 300]
            measures = {found.measure for found in meanings if found}
            if "loss" in measures or ("step" in measures and "value" in map(str.lower, names)):
                candidates.append(((len(measures), len(names), -number), _Header(delimiter, number)))
    return max(candidates)[1] if candidates else None


def _columns_by_measure(header: list[str]) -> dict[str, int]:
    by_measure: dict[str, list[tuple[int, int]]] = {}
    for column, name in enumerate(header):
        if found := meaning(name):
            by_measure.setdefault(found.measure, []).append((found.priority, column))
    columns = {}
    for measure, candidates in sorted(by_measure.items()):
        best_priority = min(candidates)[0]
        best = [column for priority, column in candidates if priority == best_priority]
        if len(best) > 1 and measure not in ("step", "epoch"):
            raise LogError(f"both {header[best[0]]} and {header[best[1]]} could be its {measure}. Keep one column")
        columns[measure] = best[0]
    return columns


def _measures_of_names(body: list[list[str]], name_column: int) -> dict[str, str]:
    """Each measure's commonest name. Trainer's closing train_loss is spelt as a curve might be, but has one row."""
    counts = Counter(cells[name_column] for cells in body if name_column < len(cells))
    name_of_measure: dict[str, str] = {}
    for name, _ in counts.most_common():
        if found := meaning(name):
            name_of_measure.setdefault(found.measure, name)
    return {name: measure for measure, name in name_of_measure.items()}


def _has_decimal_commas(cells: list[str]) -> bool:
    last_marks = {marks[-1] for cell in cells if (marks := re.findall(r"[.,]", cell))}
    if len(last_marks) > 1:
        raise LogError("some of its numbers have a decimal comma and others a point. Use one or the other")
    return last_marks == {","}


def _number(cell: str, measure: str, decimal_commas: bool, line: int) -> float:
    text = re.sub(r"[\s']", "", cell).replace("\N{MINUS SIGN}", "-")
    if measure == "step" and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        decimal_mark = "," if decimal_commas else "."
        if text[-4] == decimal_mark and text.endswith("000") and len(text) < 8:
            raise LogError(
                f"the step {cell} on line {line} could be thousands or a decimal. Save steps as plain numbers"
            )
        text = re.sub(r"[.,]", "", text)
    elif measure in ("step", "epoch"):
        text = text.replace(",", ".")
    elif decimal_commas:
        text = text.replace(".", "").replace(",", ".")
    else:
        text = text.replace(",", "")
    try:
        return float(text)
    except ValueError:
        raise LogError(
            f"its {measure} {cell[:40]!r} on line {line} is not a number. Mend or remove that line"
        ) from None
