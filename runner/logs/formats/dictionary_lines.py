"""JSON Lines, and console output with printed dictionaries such as Trainer's."""

from __future__ import annotations

import re
from collections.abc import Iterator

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
    may_drop_nans = True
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
            entry = json_document.object_on_a_line(line)
            if entry is not None:
                is_flat = "value" not in entry and line.count("{") == 1
                yield number, entry if is_flat else json_document.fields_of(entry)
            elif dictionaries := _DICTIONARY.findall(line):
                rank = printed_values.rank_of(line)
                for dictionary in dictionaries:
                    yield number, rank | dict(_ENTRY.findall(dictionary))
            elif is_json_lines:
                broken_line = number
