"""Any lines that the user's regular expression matches."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..errors import LogError
from ..log_file import LogFile
from ..rows import Row, meaning, row_of
from .base import LogFormat


class PatternLines(LogFormat):
    """Each named group of the pattern is a measure."""

    order = 20

    def recognises(self, file: LogFile) -> bool:
        return file.pattern is not None

    def rows(self, file: LogFile) -> Iterator[Row]:
        assert file.pattern is not None
        for number, line in file.lines():
            if match := file.pattern.search(line):
                values = {name: value.rstrip(",;") for name, value in match.groupdict().items() if value}
                yield row_of(values, number)


def compiled(pattern: str | None) -> re.Pattern[str] | None:
    """Checks and compiles the user's pattern, if there is one. Raises `LogError`."""
    if pattern is None:
        return None
    example = r"Write one like 'step (?P<step>\d+).*loss (?P<loss>\S+)'."
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise LogError(f"The pattern is no regular expression ({error}). {example}") from None
    if "loss" not in expression.groupindex:
        raise LogError(f"The pattern has no group named loss. {example}")
    if unknown := [name for name in expression.groupindex if not meaning(name)]:
        raise LogError(f"The pattern's group {unknown[0]} is not read. Use step, loss, grad_norm or eval_loss.")
    return expression
