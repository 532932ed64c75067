"""Where text goes: results to standard output, progress and warnings to standard error."""

from __future__ import annotations

import logging
import sys
from typing import TextIO

from rich.console import Console, RenderableType

_WIDTH_IN_A_LOG = 100_000  # so that no sentence is folded, and each can be searched for


def console_on(stream: TextIO) -> Console:
    """A console that takes text literally, and folds lines only in a terminal."""
    return Console(file=stream, width=None if stream.isatty() else _WIDTH_IN_A_LOG, markup=False, highlight=False)


def show(result: RenderableType) -> None:
    """Prints a result to standard output."""
    console_on(sys.stdout).print(result, emoji=False, crop=False)  # a command is not folded, so that it can be copied


def say(message: str) -> None:
    """Prints progress or a warning to standard error."""
    print(message, file=sys.stderr, flush=True)


class StderrHandler(logging.Handler):
    """Prints what the lower layers log, such as why they are waiting."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
