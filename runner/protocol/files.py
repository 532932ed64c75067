"""File operations that are safe on a shared file system, and when the writer is killed."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"  # ends the name of a file that is still being written


def has_entry(folder: Path, name: str) -> bool:
    """Whether the folder has that name in it.

    It lists the folder, since NFS goes on denying a name that it was asked for before another machine made it.
    """
    try:
        return any(entry.name == name for entry in folder.iterdir())
    except FileNotFoundError:
        return False


def read_tail(log: Path, size: int) -> str:
    """The last `size` bytes of a file, as text."""
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read().decode(errors="replace")


def write_atomically(path: Path, text: str) -> None:
    """Writes a text file, which readers see either whole or not at all."""
    with atomic_replace(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def atomic_replace(path: Path) -> Iterator[Path]:
    """Gives a temporary file to write, which then replaces `path`. Its name is random, since hosts share pids."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
