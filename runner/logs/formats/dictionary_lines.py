"""JSON Lines, and console output with printed dictionaries such as Trainer's."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import LogError
from ..log_file import LogFile
from ..rows import Row, row_of
from . import json_document
from .base import LogFormat

_DICTIONARY = re.compile(r"\{[^{}]*\}")
_ENTRY = re.compile(
    r"""['"]([^'"]{1,80})['"]:\s*(?:[\w.]+\()?['"]?([-+]?(?:[0-9.][0-9.eE+-]*|nan|inf(?:inity)?))(?![a-z])""", re.I
)


class DictionaryLines(LogFormat):
    """Takes every file that no other format does, and passes over the lines that hold no dictionary.

    In a file named as JSON Lines, only the last line may be something else, since it may have been cut short.
    """

    order = 1000
    file_names = ("*.jsonl",)
    preference = 30

    def recognises(self, file: LogFile) -> bool:
        return True

    def rows(self, file: LogFile) -> Iterator[Row]:
        is_json_lines = file.suffix in (".jsonl", ".ndjson")
        broken_line = None
        for number, raw_line in file.lines():
            line = raw_line.strip()
            if not line or (is_json_lines and line.startswith(("#", "//"))):
                continue
            if broken_line:
                raise LogError(f"line {broken_line} is not JSON. Mend or remove it")
            fields = _json_fields(line)
            if fields is not None:
                yield row_of(fields, number)
            elif dictionaries := _DICTIONARY.findall(line):
                for dictionary in dictionaries:
                    yield row_of(dict(_ENTRY.findall(dictionary)), number)
            elif is_json_lines:
                broken_line = number


def _json_fields(line: str) -> dict[str, Any] | None:
    """The fields of a line that is a JSON object, with those nested under `metrics` or `data`."""
    if not line.startswith("{"):
        return None
    try:
        entry = json_document.parse(line.removesuffix(","))
    except json.JSONDecodeError:
        return None
    fields = dict(entry)
    for section in ("metrics", "data"):
        if isinstance(entry.get(section), dict):
            fields |= entry[section]
    return fields
