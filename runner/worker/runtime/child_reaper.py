"""Kills what a rank has started, such as a compiler or the user's launcher, which would otherwise outlive it.

Such programs leave the rank's process group, so they are found by a variable that they inherit. Run as a program,
this module kills them once its standard input is closed.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ...protocol import process_table

_MARK = "QUALIFY_STARTED_BY"
_SHARED_MEMORY = Path("/dev/shm")
_DYING_S = 10.0


def start(mark: str, port: int) -> subprocess.Popen[bytes]:
    """Marks all that this process starts from now on, and starts a reaper.

    The reaper kills those programs when this process dies, even if its parent dies with it.
    """
    command = [sys.executable, "-S", "-m", __name__, mark, str(port)]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    os.environ[_MARK] = mark
    return reaper


def marked_with(mark: str) -> list[int]:
    """The ids of the processes that bear the mark."""
    return process_table.with_variable(_MARK, mark)


def kill_all(mark: str) -> None:
    """Kills the processes that bear the mark, and waits a while for them to go."""
    deadline = time.monotonic() + _DYING_S
    while (left := marked_with(mark)) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def free_shared_memory(port: int) -> None:
    """Removes the buffers that DeepSpeed's CPU all-reduce leaves behind. It names them for the rendezvous port."""
    for path in _SHARED_MEMORY.glob(f"deepspeed_allreduce_buffer_{os.getuid()}_*_{port}_*"):
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.stdin.read()
    kill_all(sys.argv[1])
    free_shared_memory(int(sys.argv[2]))
