"""DeepSpeed's `csv_monitor`, which writes a file for each series."""

from __future__ import annotations

from collections.abc import Iterator

from ..log_file import LogFile
from ..sample_counts import PREFIX
from ..table import Entry
from . import csv_table
from .base import LogFormat

_FILE_PREFIX = PREFIX.replace("/", "_").lower()
_LOSS_FILE = f"{_FILE_PREFIX}train_loss.csv"


class DeepspeedCsv(LogFormat):
    """The file of the loss stands for those beside it. In a folder it is found as any CSV file is."""

    def recognises(self, file: LogFile) -> bool:
        return file.path.name.lower().endswith(_LOSS_FILE)

    def entries(self, file: LogFile) -> Iterator[Entry]:
        start = file.path.name.lower().removesuffix(_LOSS_FILE) + _FILE_PREFIX
        for path in sorted(file.path.parent.iterdir()):
            if path.name.lower().startswith(start) and path.suffix.lower() == ".csv":
                for line, values in csv_table.CsvTable().entries(LogFile(path, file.options)):
                    yield (
                        line,
                        {name if name.lower() == "step" else PREFIX + name: value for name, value in values.items()},
                    )
