"""What a rank starts, such as a compiler or the user's launcher. These leave its process group, and outlive it.

They are known by a variable that they inherit. Run as a program, this ends them once its standard input is closed.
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


def guard(mark: str, port: int) -> subprocess.Popen[bytes]:
    """Marks all that this process starts from now on. The guard acts when it dies, even together with its parent."""
    command = [sys.executable, "-S", "-m", __name__, mark, str(port)]
    watching = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    os.environ[_MARK] = mark
    return watching


def of(mark: str) -> list[int]:
    return process_table.with_variable(_MARK, mark)


def end(mark: str) -> None:
    deadline = time.monotonic() + _DYING_S
    while (left := of(mark)) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def free_shared_memory(port: int) -> None:
    """DeepSpeed's all-reduce on the CPU never removes its buffers, which it names for the rendezvous port."""
    for path in _SHARED_MEMORY.glob(f"deepspeed_allreduce_buffer_{os.getuid()}_*_{port}_*"):
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.stdin.read()
    end(sys.argv[1])
    free_shared_memory(int(sys.argv[2]))
