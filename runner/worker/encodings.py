"""How a user's file is encoded. Both sides import this module."""

from __future__ import annotations

import codecs


def of(start: bytes) -> str:
    """By its byte-order mark, which decoding then drops. Windows tools write UTF-16."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
