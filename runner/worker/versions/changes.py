"""Our changes to the libraries' behaviour. Each is recorded, and shown in the report."""

from __future__ import annotations

import fcntl
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import IO, Any

NO_RECORDER = "Outside timed runs torch's flight recorder is off, since its filling would read as a leak."


def apply(device: str) -> list[str]:
    """Imports the libraries, and returns a sentence for each change made."""
    import_module("deepspeed")
    import_module("transformers").utils.logging.disable_progress_bar()
    made = []
    backend: Any = sys.modules.get("deepspeed.comm.torch")
    if device == "cpu" and hasattr(backend, "build_shm_op"):
        backend.build_shm_op = lambda: None
        made.append("DeepSpeed's shared-memory all-reduce op is not built, so gloo carries every collective.")
    extensions: Any = import_module("torch.utils.cpp_extension")
    if hasattr(extensions, "FileBaton"):
        extensions.FileBaton = _BuildLock
        made.append("torch locks the build of an op with flock, so that a killed build leaves no lock behind.")
    return made


def forget_collectives() -> None:
    """Must run before a process group is made. A size that the user has set stands."""
    sizes = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    if not any(name in os.environ for name in sizes):
        os.environ.update(dict.fromkeys(sizes, "0"))


class _BuildLock:
    """Stands in for torch's FileBaton, which waits for ever for a file that a killed process did not remove."""

    _file: IO[str]

    def __init__(self, path: str, *_: Any, **__: Any) -> None:
        self._path = Path(f"{path}.flock")

    def try_acquire(self) -> bool:
        """Waits, and then builds, which is quick where the last holder finished."""
        self._file = self._path.open("a")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        self._file.close()
