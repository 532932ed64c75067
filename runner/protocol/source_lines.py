"""A short digest of a line of source. Two of them tell whether a line has changed, without storing its text."""

from __future__ import annotations

import zlib

DIGEST_LENGTH = 4


def line_digest(line: bytes) -> str:
    """Indentation does not count."""
    return f"{zlib.crc32(line.strip()):08x}"[:DIGEST_LENGTH]
