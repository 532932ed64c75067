"""The interface of a log format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from ..log_file import LogFile
from ..rows import Row


class LogFormat:
    """Reads one kind of log into rows. Steps, resumes and NaNs are dealt with afterwards, in the same way for all."""

    # The first format that recognises a file reads it. By default a format is asked after TensorBoard and the user's
    # pattern, and before the general ones: JSON, CSV, and lines that hold dictionaries.
    order: ClassVar[int] = 30
    file_names: ClassVar[tuple[str, ...]] = ()  # globs that find it in a folder. Console output is always tried
    preference: ClassVar[int] = 100  # among equally full logs in a folder, the lowest wins
    one_log_per_folder: ClassVar[bool] = False  # the files of one folder continue each other

    def recognises(self, file: LogFile) -> bool:
        """Whether the file is in this format. Console output can be gigabytes, so read only its first `lines()`."""
        raise NotImplementedError

    def rows(self, file: LogFile) -> Iterator[Row]:
        """One row for each entry, in the file's order. `rows.row_of` makes one from named values.

        Raises `LogError`, with the cause and the cure, for what it cannot read.
        """
        raise NotImplementedError
