"""What a process's exit code says. A negative one is the number of a signal."""

from __future__ import annotations

import signal

NEVER_STARTED = 97
NO_FOLDER = 98  # it could not read its task, or write down why it failed
_OWN_DOING = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}


def is_from_outside(code: int) -> bool:
    """Whether the process was killed by a signal that its own faults do not raise."""
    return code < 0 and -code not in _OWN_DOING
