"""The scalars in a TensorBoard event file. A stack need not have tensorboard or protobuf, so this decodes them."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import LogError
from ..log_file import LogFile
from ..names import LABELS, meaning
from ..table import Entry
from .base import LogFormat

# Field numbers, from event.proto, summary.proto and tensor.proto.
_EVENT_STEP = 2
_EVENT_SUMMARY = 5
_VALUE_TAG = 1
_VALUE_SIMPLE = 2
_VALUE_TENSOR = 8
_TENSOR_DATA = (4, 5, 6)  # its raw content, its floats, its doubles

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}

# A record is its length, a checksum of that, the event, and a checksum of the event.
_HEADER_BYTES = 12
_CHECKSUM_BYTES = 4


class TensorBoardEvents(LogFormat):
    """A last record that is cut short is left out, as TensorBoard does."""

    order = 10
    file_names = ("*tfevents*",)
    preference = 20

    def find(self, folder: Path) -> list[list[Path]]:
        """The files of one folder continue each other, since each resume begins another."""
        paths = [path for (path,) in super().find(folder)]
        return [list(files) for _, files in itertools.groupby(paths, lambda path: path.parent)]

    def recognises(self, file: LogFile) -> bool:
        return "tfevents" in file.path.name

    def entries(self, file: LogFile) -> Iterator[Entry]:
        content = file.content
        start = 0
        while start + _HEADER_BYTES <= len(content):
            end = start + _HEADER_BYTES + int.from_bytes(content[start : start + 8], "little")
            if end + _CHECKSUM_BYTES > len(content):
                return
            try:
                yield from _scalars(dict(_fields(content[start + _HEADER_BYTES : end])))
            except (IndexError, KeyError, TypeError, AttributeError, struct.error):
                raise LogError(f"its record at byte {start:,} is damaged") from None
            start = end + _CHECKSUM_BYTES


def _scalars(event: dict[int, Any]) -> Iterator[Entry]:
    for _, message in _fields(event.get(_EVENT_SUMMARY, b"")):
        value = dict(_fields(message))
        tensor = dict(_fields(value.get(_VALUE_TENSOR, b"")))
        raw = value.get(_VALUE_SIMPLE) or next((tensor[field] for field in _TENSOR_DATA if field in tensor), b"")
        tag = value.get(_VALUE_TAG, b"").decode(errors="replace")
        found = meaning(tag)
        if len(raw) in (4, 8) and not (found and found.measure in ("step", *LABELS)):
            (number,) = struct.unpack("<f" if len(raw) == 4 else "<d", raw)
            yield None, {"step": event.get(_EVENT_STEP, 0), tag: number}


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        field, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            number, position = _varint(message, position)
            yield field, number
            continue
        if wire_type == _LENGTH_DELIMITED:
            size, position = _varint(message, position)
        else:
            size = _FIXED_SIZES[wire_type]
        yield field, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    """The integer that begins there, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number, position
