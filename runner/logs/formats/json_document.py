"""One JSON document: Trainer's trainer_state.json, or a list of entries."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import LogError
from ..log_file import LogFile
from ..rows import Row, row_of
from .base import LogFormat

_MAX_DEPTH = 100
_COMMENT = re.compile(r"^[ \t]*(?://|#).*", re.M)  # it leaves the line, so that errors count lines as an editor does


class JsonDocument(LogFormat):
    """Lines that are only a comment are allowed."""

    order = 40
    file_names = ("trainer_state.json",)
    preference = 10

    def recognises(self, file: LogFile) -> bool:
        if file.is_printed:
            return False
        first_line = _COMMENT.sub("", file.text)[:10_000].lstrip().partition("\n")[0].strip()
        if first_line.endswith("}") and '"log_history"' not in file.text[:100_000]:  # one object on each line
            return False
        return first_line in ("{", "[") or re.match(r'\{\s*"|\[\s*[{\[]', first_line) is not None

    def rows(self, file: LogFile) -> Iterator[Row]:
        text = _COMMENT.sub("", file.text)
        try:
            document = parse(text)
        except json.JSONDecodeError as error:
            cure = "Mend that line" if re.search(r"[\n\]}]", text[error.pos :].strip()) else "Was it cut short?"
            raise LogError(f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}). {cure}") from None
        entries = document.get("log_history") if isinstance(document, dict) else document
        if not isinstance(entries, list):
            raise LogError("it has no log_history. Name a trainer_state.json")
        return (row_of(entry) for entry in entries if isinstance(entry, dict))


def parse(text: str) -> Any:
    """JSON, with every number a float. Raises `LogError` if it nests too deeply."""
    too_deep = LogError(f"it nests deeper than the limit of {_MAX_DEPTH}. Check that it is the right file")
    if re.search(rf"(?:[\[{{]\s*){{{_MAX_DEPTH}}}", text[:10_000]):
        raise too_deep
    try:
        return json.loads(text, parse_int=float)
    except RecursionError:
        raise too_deep from None
