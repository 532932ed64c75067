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
_MAX_TITLE_LINES = 20


def read_rows(
    lines: Iterator[str], path: Path, first_line: int, longest_cell: int
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the line on which each row starts, and its usable cells by column. Raises UsageError if malformed."""
    csv.field_size_limit(longest_cell)
    header_line, delimiter, header = _find_header(lines, path, first_line)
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


def _find_header(lines: Iterator[str], path: Path, first_line: int) -> tuple[int, str, list[str]]:
    """Returns the header's line number, the delimiter and the columns' names.

    Comments and lines with at most one cell, such as a title, may come before it.
    """
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    likely_header = ""
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), first_line):
        names_by_delimiter = {delimiter: _column_names(line, delimiter) for delimiter in delimiters}
        delimiter, names = max(names_by_delimiter.items(), key=lambda item: len(usable_fields(item[1])))
        if usable_fields(names):
            return number, delimiter, names
        has_several_cells = any(_count_filled(cells) > 1 for cells in names_by_delimiter.values())
        if has_several_cells and not line.startswith("#"):
            likely_header = line.strip()
            break
        if not likely_header:
            likely_header = line.strip()
    raise UsageError(
        f"{path} has no column that can be used in its header: {likely_header:.300}\n"
        f"Begin it with a header that names a {FORMS}. For one document on each line, rename the file to .txt."
    )


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell)


def _column_names(line: str, delimiter: str) -> list[str]:
    try:
        return [field_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
