"""Reads the user's own text: plain text, JSON Lines, or a JSON list."""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from runner.errors import UsageError
from runner.worker import encodings

Document = tuple[str, str]  # a prompt, which may be empty, and the text to learn

MOST_DOCUMENTS = 100_000  # the rest of a larger file is not read
_PAIRS = [
    (("prompt",), "completion"),
    (("prompt",), "response"),
    (("instruction", "input"), "output"),
    (("question",), "answer"),
]
_FORMS = 'Give each a "text", a "prompt" and "completion", an "instruction" and "output", or "messages".'


def read(path: Path) -> list[Document]:
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, encoding=encodings.of(raw.peek(2)))
            documents = list(itertools.islice(filter(_has_text, _documents(file, path)), MOST_DOCUMENTS))
    except OSError as error:
        raise UsageError(f"data={path} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeError:
        raise UsageError(f"data={path} is not UTF-8 text. Save it as UTF-8, uncompressed.") from None
    if not documents:
        raise UsageError(f"data={path} holds no text. Give a text file, or JSON Lines.")
    return documents


def _documents(file: TextIO, path: Path) -> Iterator[Document]:
    lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
    start, first = next(lines, (1, ""))
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") and first.lstrip().startswith("["):
        records = _json(first + file.read(), path, start)
        yield from (_document(one, f"{path}, item {number}") for number, one in enumerate(records, start=1))
        return
    is_json = suffix in (".jsonl", ".ndjson", ".json") or first.lstrip().startswith('{"')
    for number, line in itertools.chain([(start, first)] if first else [], lines):
        yield _document(_json(line, path, number), f"{path}, line {number}") if is_json else ("", f"{line.strip()}\n")


def _json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        raise UsageError(f"{where}: {error.msg}. Write one JSON object on each line, or one JSON list.") from None


def _document(record: Any, where: str) -> Document:
    if isinstance(record, str):
        return "", record
    if not isinstance(record, dict):
        raise UsageError(f"{where} is not a JSON object. {_FORMS}")
    fields = {str(key).strip().lower(): "" if value is None else value for key, value in record.items()}
    if isinstance(fields.get("text"), str):
        return "", fields["text"]
    for asking, answer in _PAIRS:
        if isinstance(fields.get(asking[0]), str) and isinstance(fields.get(answer), str):
            return "".join(f"{fields[key]}\n" for key in asking if fields.get(key)), fields[answer]
    turns = fields.get("messages")
    if turns and isinstance(turns, list) and all(isinstance(one, dict) and "content" in one for one in turns):
        *before, last = (f"{one.get('role', 'user')}: {one['content']}\n" for one in turns)
        return "".join(before), last
    raise UsageError(f"{where} has no text that can be used among: {', '.join(record) or 'no keys'}. {_FORMS}")


def _has_text(document: Document) -> bool:
    return bool(document[1].strip())
