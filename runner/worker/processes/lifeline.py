"""Ends a parent when its launcher goes. A signal would not reach into a container, but a closed pipe does."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import sys


def hold() -> None:
    """The launcher keeps our standard input open and never writes to it. Its closing raises SIGIO, which kills."""
    line = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that prompts must not wait for an answer
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, fcntl.F_SETFL, fcntl.fcntl(line, fcntl.F_GETFL) | os.O_ASYNC)
    if select.select([line], [], [], 0)[0]:
        sys.exit("The launcher has gone.")
