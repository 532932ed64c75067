"""The scalars in a TensorBoard event file. A stack need not have tensorboard or protobuf, so this reads the wire."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from .curves import LogError, Row, meaning

# Field numbers, from event.proto, summary.proto and tensor.proto.
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_IN_A_TENSOR = (4, 5, 6)  # its raw content, its floats, its doubles
_HEAD, _CHECKSUM = 12, 4


def read(content: bytes) -> Iterator[Row]:
    """A last record that is cut short is left out, as TensorBoard does."""
    at = 0
    while at + _HEAD <= len(content):
        end = at + _HEAD + int.from_bytes(content[at : at + 8], "little")
        if end + _CHECKSUM > len(content):
            return
        try:
            yield from _scalars(dict(_fields(content[at + _HEAD : end])))
        except (IndexError, KeyError, TypeError, AttributeError, struct.error):
            raise LogError(f"its record at byte {at:,} is damaged") from None
        at = end + _CHECKSUM


def _scalars(event: dict[int, Any]) -> Iterator[Row]:
    for _, packed in _fields(event.get(_SUMMARY, b"")):
        value = dict(_fields(packed))
        tensor = dict(_fields(value.get(_TENSOR, b"")))
        raw = value.get(_SIMPLE_VALUE) or next((tensor[field] for field in _IN_A_TENSOR if field in tensor), b"")
        named = meaning(value.get(_TAG, b"").decode(errors="replace"))
        if named and named[0] != "step" and len(raw) in (4, 8):
            yield {"step": float(event.get(_STEP, 0)), named[0]: struct.unpack("<f" if len(raw) == 4 else "<d", raw)[0]}


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            number, at = _varint(message, at)
            yield key >> 3, number
            continue
        size, at = _varint(message, at) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], at)
        yield key >> 3, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number, at = number | (message[at] & 0x7F) << shift, at + 1
        if message[at - 1] < 0x80:
            break
    return number, at
