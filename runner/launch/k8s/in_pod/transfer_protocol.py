"""Files over a byte stream, in either direction. Each is a line of JSON and then its bytes, and lands whole or not."""

from __future__ import annotations

import contextlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

Stream = io.BufferedIOBase
Listing = dict[str, list[int]]  # by name: size, and time of change in nanoseconds
IncomingFile = tuple[dict[str, Any], Iterator[bytes]]

_CHUNK = 1 << 20
_LEFT_BEHIND = ("scratch", "__pycache__")


def write_message(stream: Stream, message: object) -> None:
    stream.write(json.dumps(message).encode() + b"\n")


def read_message(stream: Stream) -> Any:
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError("the stream ended early")
    return json.loads(line)


def scan(root: Path, folders: Iterable[str]) -> Listing:
    """Names are read before sizes, so a result that is listed comes with the final sizes of its records."""
    found: Listing = {}
    for folder in folders:
        for parent, children, files in os.walk(root / folder):
            children[:] = [child for child in children if child not in _LEFT_BEHIND]
            for path in (Path(parent, name) for name in files):
                with contextlib.suppress(FileNotFoundError):  # renamed meanwhile
                    found[path.relative_to(root).as_posix()] = _stamp(path)
    return found


def send(stream: Stream, files: Iterable[tuple[str, Path]]) -> None:
    for name, path in files:
        if path.is_symlink():
            write_message(stream, {"name": name, "link": str(path.readlink())})
        elif path.is_dir():
            write_message(stream, {"name": name, "folder": True})
        else:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                runs = bool(status.st_mode & 0o100)
                write_message(
                    stream, {"name": name, "size": status.st_size, "changed": status.st_mtime_ns, "runs": runs}
                )
                for chunk in _chunks(file, status.st_size):
                    stream.write(chunk)
    write_message(stream, None)


def incoming_files(stream: Stream) -> Iterator[IncomingFile]:
    while label := read_message(stream):
        chunks = _chunks(stream, label.get("size", 0))
        yield label, chunks
        for _ in chunks:  # what the receiver did not take
            pass


def unpack(root: Path, incoming: IncomingFile) -> None:
    label, chunks = incoming
    path = root / label["name"]
    if ".." in PurePosixPath(label["name"]).parts or not path.parent.resolve().is_relative_to(root.resolve()):
        raise PermissionError(f"{label['name']} lies outside the run")
    (path if label.get("folder") else path.parent).mkdir(parents=True, exist_ok=True)
    if label.get("folder"):
        return
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if "link" in label:
            partial.symlink_to(label["link"])
        else:
            with partial.open("wb") as file:
                file.writelines(chunks)
            if label["runs"]:
                partial.chmod(partial.stat().st_mode | 0o110)
            os.utime(partial, ns=(label["changed"], label["changed"]))  # or ninja would compile the ops again
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _stamp(path: Path) -> list[int]:
    if path.is_symlink():
        return [0, 0]
    with path.open("rb") as file:  # NFS asks its server again only when a file is opened
        status = os.fstat(file.fileno())
    return [status.st_size, status.st_mtime_ns]


def _chunks(source: Stream, size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := source.read(min(size, _CHUNK))):
            raise EOFError("a file ended early")
        size -= len(chunk)
        yield chunk
