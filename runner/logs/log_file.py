"""A file that may be a log, read only as far as a format asks for it."""

from __future__ import annotations

import functools
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import LogError, NoLossError
from .options import Options

PRINTED_SUFFIXES = (".log", ".out")

_MAX_BYTES = 1 << 30
_STREAMED_ABOVE = 1 << 20
_HEAD_BYTES = 1 << 18
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
_CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.M)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class LogFile:
    """What a `LogFormat` is given. Each way of reading it may raise `LogError` or OSError."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        self.options = options
        self.suffix = path.suffix.lower()

    @property
    def is_printed(self) -> bool:
        """Whether it is a job's console output, by its name."""
        return self.suffix in PRINTED_SUFFIXES

    @functools.cached_property
    def content(self) -> bytes:
        """All its bytes."""
        self.check_size()
        return self.path.read_bytes()

    @functools.cached_property
    def text(self) -> str:
        """All its text, with plain line endings. Markdown's code fences are left as empty lines."""
        text = _as_text(self.content)
        if not text or text.isspace():
            raise NoLossError("no training loss was found in it, since it is empty")
        return text

    @functools.cached_property
    def head(self) -> str:
        """The start of `text`, which is enough to tell the format by."""
        if not self.path.is_file():
            self.check_size()
        with self.path.open("rb") as file:
            return _as_text(file.read(_HEAD_BYTES))

    def check_size(self) -> None:
        """Raises `LogError` for a file that is too large to be read whole."""
        if not self.path.is_file() or self.path.stat().st_size > _MAX_BYTES:
            raise LogError("it is no plain file within the limit of 1 GiB. Cut it down to the lines with metrics")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number from 1, without colour codes. Unlike `text`, it takes output of any size."""
        is_large = self.is_printed and self.path.is_file() and self.path.stat().st_size > _STREAMED_ABOVE
        for number, line in enumerate(self._streamed() if is_large else self.text.split("\n"), start=1):
            uncoloured = _COLOUR.sub("", line) if "\x1b" in line else line
            yield number, uncoloured.replace("\N{NO-BREAK SPACE}", " ")

    def _streamed(self) -> Iterator[str]:
        """A job may print gigabytes, and with no line break."""
        with self.path.open("rb") as raw:
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace")
            unreported = 0
            while line := text.readline(_STREAMED_ABOVE):
                yield line
                unreported += len(line)
                if unreported >= _STREAMED_ABOVE and self.options.report_progress:
                    self.options.report_progress()
                    unreported = 0


def _as_text(content: bytes) -> str:
    if content.startswith(_ARCHIVE_SIGNATURES):
        raise LogError("it is a workbook or an archive. Unpack it, or save it as CSV")
    text = content.decode(json.detect_encoding(content), errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return _CODE_FENCE.sub("", text) if "```" in text else text
