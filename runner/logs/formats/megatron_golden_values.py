"""The golden values of Megatron-LM's functional tests."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..errors import LogError
from ..log_file import LogFile
from ..table import Entry
from . import json_document
from .base import LogFormat

_NOT_RECORDED = "nan"  # as text. A value that really was NaN is JSON's bare NaN


class MegatronGoldenValues(LogFormat):
    """For each series, its values by step, or in older files a list of them at an interval."""

    file_names = ("golden_values*.json",)

    def recognises(self, file: LogFile) -> bool:
        return not file.is_printed and '"values"' in file.head and '"step_interval"' in file.head

    def entries(self, file: LogFile) -> Iterator[Entry]:
        document = json_document.load(file)
        try:
            for name, series in document.items():
                if isinstance(series, dict):
                    for step, value in _points(series):
                        if value != _NOT_RECORDED:
                            yield None, {"step": step, name: value}
        except (AttributeError, KeyError, TypeError):
            raise LogError("a series lacks its values, start_step or step_interval. Record the file again") from None


def _points(series: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    values = series["values"]
    if isinstance(values, dict):
        yield from values.items()
        return
    for index, value in enumerate(values):  # the list was cut from all the steps, whose first is 1
        yield max(1, series["start_step"]) + index * series["step_interval"], value
