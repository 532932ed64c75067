"""Ends a process when the one that started it goes."""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import signal
import sys

from . import exit_codes

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when its parent dies. Call it just after the fork."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(exit_codes.NEVER_STARTED)


def die_when_stdin_closes() -> None:
    """Has this process killed when its launcher goes.

    A signal would not reach into a container, but a closed pipe does. The launcher keeps our standard input open and
    never writes to it. Its closing raises SIGIO, which kills.
    """
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that prompts must not wait for an answer
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:
        sys.exit("The launcher has gone.")
