"""CSV, as spreadsheets and experiment trackers export it."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from .curves import EMPTY, LogError, Row, labelled, meaning

_DELIMITERS = ";\t,|"
_LINES_BEFORE_THE_HEADER = 20
_NAME_COLUMNS = ("key", "metric", "name", "tag")  # of a table with one row for each value


def has_a_header(text: str) -> bool:
    return _header(text) is not None


def read(text: str, file_name: str) -> Iterator[Row]:
    if (found := _header(text)) is None:
        first = next((line for line in text[:10_000].splitlines() if line.strip()), "")[:120]
        raise LogError(f"no column of it is named like loss or train/loss. It begins: {first}")
    delimiter, skipped = found
    reader = csv.reader(itertools.islice(io.StringIO(text), skipped, None), delimiter=delimiter, skipinitialspace=True)
    try:
        header, *body = ([cell.strip() for cell in row] for row in reader)
    except csv.Error as error:
        raise LogError(f"line {skipped + reader.line_num} is not CSV ({error})") from None
    lowered = [name.lower() for name in header]
    key = next((lowered.index(name) for name in _NAME_COLUMNS if name in lowered and "value" in lowered), None)
    columns = _columns(header)
    if "loss" not in columns and key is None:  # TensorBoard exports one curve, and names it in the file's name
        if (meaning(file_name.rpartition(".")[0].rpartition("tag-")[2]) or ("",))[0] != "loss":
            raise LogError("its column Value does not say what it holds. Rename that column to loss")
        columns["loss"] = lowered.index("value")
    measured = [at for name, at in columns.items() if name != "step"] + (
        [] if key is None else [lowered.index("value")]
    )
    commas = _has_decimal_commas([row[at] for row in body for at in measured if at < len(row)])
    # Trainer's closing train_loss is spelt as a curve might be, and has one row.
    names = Counter(row[key] for row in body if key is not None and key < len(row))
    commonest = {named[0]: name for name, _ in reversed(names.most_common()) if (named := meaning(name))}
    measure_of = {name: measure for measure, name in commonest.items()}
    for number, row in enumerate(body, start=skipped + 2):
        if row == header or not any(row):
            continue
        if any(row[len(header) :]):
            raise LogError(
                f"line {number} has more cells than the header. Save it with semicolons, or with decimal points"
            )
        own = dict(columns)
        if key is not None and key < len(row) and row[key] in measure_of:
            own[measure_of[row[key]]] = lowered.index("value")
        cells = {name: row[at] for name, at in own.items() if at < len(row) and row[at].lower() not in EMPTY}
        numbers = {name: _number(cell, name, commas, number) for name, cell in cells.items()}
        yield labelled(numbers, dict(zip(header, row, strict=False)))


def _header(text: str) -> tuple[str, int] | None:
    """The delimiter, and how many lines come before. A title that reads `loss` loses to a line with more names."""
    found = []
    for number, line in enumerate(text[:1_000_000].split("\n")[:_LINES_BEFORE_THE_HEADER]):
        for delimiter in _DELIMITERS:
            names = [name.strip(' "') for name in line.split(delimiter)]
            measures = {known[0] for name in names if len(name) < 300 and (known := meaning(name))}
            if "loss" in measures or ("step" in measures and "value" in map(str.lower, names)):
                found.append((len(measures), len(names), -number, delimiter))
    return (best[3], -best[2]) if (best := max(found, default=None)) else None


def _columns(header: list[str]) -> dict[str, int]:
    named = sorted((known[0], known[1], at) for at, name in enumerate(header) if (known := meaning(name)))
    columns = {}
    for measure, group in itertools.groupby(named, lambda one: one[0]):
        (_, rank, at), *others = group
        if measure not in ("step", "epoch") and others and others[0][1] == rank:
            raise LogError(f"both {header[at]} and {header[others[0][2]]} could be its {measure}. Keep one column")
        columns[measure] = at
    return columns


def _has_decimal_commas(cells: list[str]) -> bool:
    last_marks = {marks[-1] for cell in cells if (marks := re.findall(r"[.,]", cell))}
    if len(last_marks) > 1:
        raise LogError("some of its numbers have a decimal comma and others a point. Use one or the other")
    return last_marks == {","}


def _number(cell: str, measure: str, commas: bool, line: int) -> float:
    text = re.sub(r"[\s']", "", cell).replace("\N{MINUS SIGN}", "-")
    if measure == "step" and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        if (text[-4] == ".") != commas and text.endswith("000") and len(text) < 8:
            raise LogError(
                f"the step {cell} on line {line} could be thousands or a decimal. Save steps as plain numbers"
            )
        text = re.sub(r"[.,]", "", text)
    elif measure in ("step", "epoch"):
        text, commas = text.replace(",", "."), False
    try:
        return float(text.replace(".", "").replace(",", ".") if commas else text.replace(",", ""))
    except ValueError:
        raise LogError(
            f"its {measure} {cell[:40]!r} on line {line} is not a number. Mend or remove that line"
        ) from None
