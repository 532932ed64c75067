"""Reads the user's own text: plain text, JSON Lines, a JSON list, CSV or TSV."""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from runner.errors import UsageError
from runner.plan.dataset import records, tables
from runner.plan.dataset.records import Document as Document

MOST_DOCUMENTS = 100_000  # the rest of a larger file is not read
LONGEST_LINE = 1 << 27  # characters
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_HINT = "Write one JSON object on each line, or one JSON list."


def read(path: Path) -> list[Document]:
    """Reads the documents that have text. Raises UsageError if the file is unreadable, is malformed or has none."""
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)))
            with_text = filter(records.has_text, _documents(file, path))
            documents = list(itertools.islice(with_text, MOST_DOCUMENTS))
    except OSError as error:
        raise UsageError(f"data={path} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeError:
        raise UsageError(f"data={path} is not UTF-8 text. Save it as UTF-8, uncompressed.") from None
    if not documents:
        raise UsageError(f"data={path} holds no text. Give a text file, JSON Lines or CSV.")
    return documents


def _documents(file: TextIO, path: Path) -> Iterator[Document]:
    """Chooses the format by the file's suffix and by its first line that is not blank."""
    first_number = 1
    first_line = file.readline(LONGEST_LINE)
    while first_line.isspace():
        first_number += 1
        first_line = file.readline(LONGEST_LINE)
    if not first_line:
        return
    suffix = path.suffix.lower()
    lines = _lines(first_line, file, path, first_number)
    if suffix in _JSON_SUFFIXES and first_line.lstrip().startswith("["):
        for number, record in enumerate(_parse_json(first_line + file.read(), path, first_number), start=1):
            yield records.to_document(record, f"{path}, item {number}")
    elif suffix in _JSON_SUFFIXES or first_line.lstrip().startswith('{"'):
        for number, line in enumerate(lines, first_number):
            if line.strip():
                yield records.to_document(_parse_json(line, path, number), f"{path}, line {number}")
    elif suffix in tables.SUFFIXES:
        for number, cells in tables.read_rows(lines, path, first_number, LONGEST_LINE):
            chats = {name: _parse_chat_cell(cells[name], path, number) for name in records.CHAT_FIELDS if name in cells}
            yield records.to_document(cells | chats, f"{path}, line {number}")
    else:
        yield from (("", f"{line.strip()}\n") for line in lines)


def _lines(line: str, file: TextIO, path: Path, number: int) -> Iterator[str]:
    """Yields `line`, which was already read and has that number, and then the rest of the file."""
    while line:
        if len(line) >= LONGEST_LINE:
            raise UsageError(
                f"{path}, line {number} is longer than the limit of {LONGEST_LINE:,} characters. "
                "Put each document on a line of its own."
            )
        yield line
        number += 1
        line = file.readline(LONGEST_LINE)


def _parse_chat_cell(cell: str, path: Path, line: int) -> Any:
    return _parse_json(cell.strip() or "[]", path, line, "Write the messages in this cell as a JSON list.")


def _parse_json(text: str, path: Path, line: int, hint: str = _JSON_HINT) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {line + error.lineno - 1}, column {error.colno}: {error.msg}. {hint}") from None
    except RecursionError:
        raise UsageError(f"{path}, line {line}: the JSON nests too deeply to be read. {hint}") from None
    except ValueError:
        raise UsageError(f"{path}, line {line}: a number is too long to be read. Put it in quotes.") from None
