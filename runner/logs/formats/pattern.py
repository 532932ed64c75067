"""Any lines that the user's regular expression matches."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .. import printed_values
from ..log_file import LogFile
from ..table import Entry
from .base import LogFormat

_EPOCH = re.compile(r"\bepoch\W{0,3}(\d+(?:\.\d+)?)", re.I)


class PatternLines(LogFormat):
    """Each named group of the pattern is a measure. A rank or an epoch on the line counts even without a group."""

    order = 20

    def recognises(self, file: LogFile) -> bool:
        return file.options.pattern is not None

    def entries(self, file: LogFile) -> Iterator[Entry]:
        pattern = re.compile(file.options.pattern or "")
        for number, line in file.lines():
            if match := pattern.search(line):
                values = printed_values.rank_of(line)
                if "step" in pattern.groupindex and (epoch := _EPOCH.search(line)):
                    values["epoch"] = epoch[1]
                values |= {name: value.rstrip(",;") for name, value in match.groupdict().items() if value}
                yield number, values
