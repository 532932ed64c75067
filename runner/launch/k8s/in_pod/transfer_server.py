"""The courier pod's end of the line. It serves the claim over standard input and output, to one `exec` at a time."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from runner.launch.k8s.in_pod import transfer_protocol
from runner.protocol import redaction

IDLE_S = 600
_LAST_USED = Path("/tmp/last-used")


class _Line(io.FileIO):
    """Notes that it is in use. A line whose other end has vanished can stay open for ever."""

    def readinto(self, buffer: Any) -> int | None:
        _LAST_USED.touch()
        return super().readinto(buffer)

    def write(self, data: Any) -> int:
        _LAST_USED.touch()
        return super().write(data)


def linger() -> None:
    """The pod's main process. It ends by itself, so that a killed controller leaves no courier behind."""
    _LAST_USED.touch()
    while time.time() - _LAST_USED.stat().st_mtime < IDLE_S:
        time.sleep(5)


def serve(root: Path) -> None:
    os.umask(0o002)  # the users of a claim share its group
    asked, told = io.BufferedReader(_Line(0, "r")), io.BufferedWriter(_Line(1, "w"))
    with contextlib.suppress(EOFError):
        while True:
            verb, names = transfer_protocol.read_message(asked)
            if verb == "send":
                transfer_protocol.send(told, ((name, root / name) for name in names))
            else:
                try:
                    transfer_protocol.write_message(told, {"answer": _answer(root, verb, names, asked)})
                except OSError as error:
                    transfer_protocol.write_message(told, {"error": str(error)})
            told.flush()


def _answer(
    root: Path, verb: str, names: list[str], asked: transfer_protocol.Stream
) -> transfer_protocol.Listing | None:
    if verb == "scan":
        return transfer_protocol.scan(root, names)
    if verb == "take":
        arriving = transfer_protocol.incoming_files(asked)
        try:
            for incoming in arriving:
                transfer_protocol.unpack(root, incoming)
        finally:
            for _ in arriving:  # or the sender would never get to hear why
                pass
    elif verb == "blot":  # the variables named on the command line, whatever their names look like
        for log in (log for name in names for log in (root / name).rglob("*.log")):
            redaction.redact(log, {f"{name}_SECRET": os.environ[name] for name in sys.argv[2:]})
    elif verb == "remove":
        for folder in filter(Path.exists, (root / name for name in names)):
            shutil.rmtree(folder)
    return None


if __name__ == "__main__":
    serve(Path(sys.argv[1])) if sys.argv[1:] else linger()
