"""The program in the transfer pod. It serves the volume claim over standard input and output, to one `exec`."""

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


class _ActivityRecordingFile(io.FileIO):
    """Records each use. An open connection is no sign of life: one whose client has vanished can stay open for ever."""

    def readinto(self, buffer: Any) -> int | None:
        _LAST_USED.touch()
        return super().readinto(buffer)

    def write(self, data: Any) -> int:
        _LAST_USED.touch()
        return super().write(data)


def wait_until_idle() -> None:
    """Be the pod's main process, and exit once it is unused, so that a killed controller leaves no pod behind."""
    _LAST_USED.touch()
    while time.time() - _LAST_USED.stat().st_mtime < IDLE_S:
        time.sleep(5)


def serve(root: Path) -> None:
    """Answer a TransferClient's requests about the files under `root`, until it disconnects."""
    os.umask(0o002)  # the users of a claim share its group
    requests = io.BufferedReader(_ActivityRecordingFile(0, "r"))
    replies = io.BufferedWriter(_ActivityRecordingFile(1, "w"))
    with contextlib.suppress(EOFError):
        while True:
            verb, names = transfer_protocol.read_message(requests)
            if verb == "send":
                transfer_protocol.send(replies, ((name, root / name) for name in names))
            else:
                try:
                    transfer_protocol.write_message(replies, {"answer": _answer(root, verb, names, requests)})
                except OSError as error:
                    transfer_protocol.write_message(replies, {"error": str(error)})
            replies.flush()


def _answer(
    root: Path, verb: str, names: list[str], requests: transfer_protocol.Stream
) -> transfer_protocol.Listing | None:
    if verb == "scan":
        return transfer_protocol.scan(root, names)
    if verb == "take":
        arriving = transfer_protocol.incoming_files(requests)
        try:
            for incoming in arriving:
                transfer_protocol.unpack(root, incoming)
        finally:
            for _ in arriving:  # read the rest, or the sender would never see the error
                pass
    elif verb == "redact":  # the variables named on the command line, whatever their names look like
        for name in names:
            for log in (root / name).rglob("*.log"):
                redaction.redact(log, {f"{name}_SECRET": os.environ[name] for name in sys.argv[2:]})
    elif verb == "remove":
        for folder in filter(Path.exists, (root / name for name in names)):
            shutil.rmtree(folder)
    return None


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(Path(sys.argv[1]))
    else:
        wait_until_idle()
