"""Reads the user's data from CSV or TSV, as records named by the header."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from runner.errors import UsageError
from runner.plan.dataset.records import FORMS, field_name, usable_fields

SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


def records(
    lines: Iterator[str], path: Path, first_line: int, longest_cell: int
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's usable cells, with the line on which the row starts."""
    csv.field_size_limit(longest_cell)
    header_line, delimiter, header = _header(lines, path, first_line)
    usable = usable_fields(header)
    for name in usable:
        if header.count(name) > 1:
            raise UsageError(f"{path}, line {header_line}: two columns are named {name}. Rename one.")
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = header_line + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise UsageError(
                    f"{path}, line {line} has {len(row)} cells, and the header has {len(header)}. "
                    f"Put double quotes around text that holds {delimiter!r}."
                )
            if list(map(field_name, row)) != header:  # files that were joined repeat it
                cells = itertools.zip_longest(header, row, fillvalue="")
                yield line, {name: cell for name, cell in cells if name in usable}
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{path}, line {line}: the row cannot be read ({error}). Close its quotes, and write a " inside them as "".'
        ) from None


def _header(lines: Iterator[str], path: Path, first_line: int) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the columns' names. Lines with one cell at most, such as a title, may come first."""
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    seen = []
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), first_line):
        splits = {delimiter: _names(line, delimiter) for delimiter in delimiters}
        delimiter = max(splits, key=lambda each: len(usable_fields(splits[each])))
        if usable_fields(splits[delimiter]):
            return number, delimiter, splits[delimiter]
        seen.append(line.strip())
        if any(len(list(filter(None, names))) > 1 for names in splits.values()) and not line.startswith("#"):
            seen = seen[-1:]
            break
    raise UsageError(
        f"{path} has no column that can be used in its header: {next(filter(None, seen), ''):.300}\n"
        f"Begin it with a header that names a {FORMS}. For one document on each line, rename the file to .txt."
    )


def _names(line: str, delimiter: str) -> list[str]:
    try:
        return [field_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
