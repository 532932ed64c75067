"""Sends files over a byte stream, in either direction. Each is a JSON header line, and then its bytes."""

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
_SKIPPED_FOLDERS = ("scratch", "__pycache__")


def write_message(stream: Stream, message: object) -> None:
    """Write one line of JSON."""
    stream.write(json.dumps(message).encode() + b"\n")


def read_message(stream: Stream) -> Any:
    """Read one line of JSON. Raises EOFError if the stream ends first."""
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError("the stream ended early")
    return json.loads(line)


def scan(root: Path, folders: Iterable[str]) -> Listing:
    """List the files under some folders of `root`.

    Names are read before sizes, so a result that is listed comes with the final sizes of its records.
    """
    listing: Listing = {}
    for folder in folders:
        for parent, children, files in os.walk(root / folder):
            children[:] = [child for child in children if child not in _SKIPPED_FOLDERS]
            for path in (Path(parent, name) for name in files):
                with contextlib.suppress(FileNotFoundError):  # renamed meanwhile
                    listing[path.relative_to(root).as_posix()] = _size_and_mtime(path)
    return listing


def send(stream: Stream, files: Iterable[tuple[str, Path]]) -> None:
    """Send each path under the name paired with it, and then an end marker. A file that has vanished is skipped."""
    for name, path in files:
        if path.is_symlink():
            write_message(stream, {"name": name, "link": str(path.readlink())})
        elif path.is_dir():
            write_message(stream, {"name": name, "folder": True})
        else:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                executable = bool(status.st_mode & 0o100)
                write_message(
                    stream,
                    {"name": name, "size": status.st_size, "changed": status.st_mtime_ns, "executable": executable},
                )
                for chunk in _chunks(file, status.st_size):
                    stream.write(chunk)
    write_message(stream, None)


def incoming_files(stream: Stream) -> Iterator[IncomingFile]:
    """Yield the header and content of each file that `send` wrote."""
    while header := read_message(stream):
        chunks = _chunks(stream, header.get("size", 0))
        yield header, chunks
        for _ in chunks:  # what the receiver did not take
            pass


def unpack(root: Path, incoming: IncomingFile) -> None:
    """Write a received file under `root`, whole or not at all. Raises PermissionError if it would land outside."""
    header, chunks = incoming
    path = root / header["name"]
    if ".." in PurePosixPath(header["name"]).parts or not path.parent.resolve().is_relative_to(root.resolve()):
        raise PermissionError(f"{header['name']} lies outside the run")
    if header.get("folder"):
        path.mkdir(parents=True, exist_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if "link" in header:
            partial.symlink_to(header["link"])
        else:
            with partial.open("wb") as file:
                file.writelines(chunks)
            if header["executable"]:
                partial.chmod(partial.stat().st_mode | 0o110)
            os.utime(partial, ns=(header["changed"], header["changed"]))  # or ninja would compile the ops again
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _size_and_mtime(path: Path) -> list[int]:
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
