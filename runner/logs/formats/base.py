"""The interface of a log format."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from ..log_file import LogFile
from ..table import Entry, Table, from_entries


class LogFormat:
    """Reads one kind of log. Names, steps, ranks and resumes are dealt with afterwards, in the same way for all."""

    # The first format that recognises a file reads it. By default a format is asked after TensorBoard and the user's
    # pattern, and before the general ones: JSON, CSV, lines that hold dictionaries, and plain lines.
    order: ClassVar[int] = 30
    may_share_a_file: ClassVar[bool] = (
        False  # as printed lines do. The next format then reads it too, and the fuller log is taken
    )
    may_drop_nans: ClassVar[bool] = False  # some of its writers save NaN as an empty cell or a null
    file_names: ClassVar[tuple[str, ...]] = ()  # globs that find it in a folder. Console output is always tried
    preference: ClassVar[int] = 100  # among equally full logs in a folder, the lowest wins

    def recognises(self, file: LogFile) -> bool:
        """Whether the file is in this format. Console output can be gigabytes, so use `head` or `lines()`."""
        raise NotImplementedError

    def entries(self, file: LogFile) -> Iterator[Entry]:
        """Each entry in the file's order: its line number or None, and its values under the names that they have there.

        Raises `LogError`, with the cause and the cure, for what it cannot read.
        """
        raise NotImplementedError

    def table(self, files: list[LogFile]) -> Table:
        """The entries of the files that make up one log, as columns."""
        return from_entries((entry for file in files for entry in self.entries(file)), files[0].options)

    def find(self, folder: Path) -> list[list[Path]]:
        """The logs in a folder, each as the files that make it up."""
        paths = {path for name in self.file_names for path in folder.rglob(name)}
        return [[path] for path in sorted(paths, key=lambda path: (len(path.parts), path))]
