"""JSON Lines, and console output with printed dictionaries such as Trainer's."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .. import printed_values
from ..errors import LogError
from ..log_file import LogFile
from ..table import Entry
from . import json_document
from .base import LogFormat

_DICTIONARY = re.compile(r"\{[^{}]*\}")
_ENTRY = re.compile(
    r"""['"]([^'"]{1,80})['"]:\s*(?:[\w.]+\()?['"]?([-+]?(?:[0-9.][0-9.eE+-]*|nan|inf(?:inity)?))(?![a-z])""", re.I
)


class DictionaryLines(LogFormat):
    """Passes over the lines that hold no dictionary.

    In a file named as JSON Lines, only the last line may be something else, since it may have been cut short.
    """

    order = 950
    may_share_a_file = True
    file_names = ("*.jsonl",)
    preference = 30

    def recognises(self, file: LogFile) -> bool:
        return True

    def entries(self, file: LogFile) -> Iterator[Entry]:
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
                yield number, fields
            elif dictionaries := _DICTIONARY.findall(line):
                rank = printed_values.rank_of(line)
                for dictionary in dictionaries:
                    yield number, rank | dict(_ENTRY.findall(dictionary))
            elif is_json_lines:
                broken_line = number


def _json_fields(line: str) -> Mapping[str, Any] | None:
    """The fields of a line that is a JSON object."""
    if not line.startswith("{"):
        return None
    try:
        entry: dict[str, Any] = json_document.parse(line.removesuffix(","))
    except json.JSONDecodeError:
        return None
    return json_document.fields_of(entry) if "value" in entry or line.count("{") > 1 else entry
