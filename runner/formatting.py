"""Lists, counts, sizes and quoted output, as a sentence has them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable

_CONTROL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f]+|\x1b")


def listing(items: Iterable[object], last: str = "and") -> str:
    words = [str(item) for item in items]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    """Of bytes."""
    power = next((power for power in (3, 2, 1) if abs(number) >= 1024**power), 0)
    scaled = number / 1024**power
    return f"{scaled:{'.3g' if abs(scaled) < 100 else ',.0f'}} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def plain(printed: str) -> str:
    """Without colours, or anything else that would command a terminal."""
    return _CONTROL_CODES.sub("", printed)


def slug(text: str) -> str:
    """The text as a short, safe file name. A digest keeps texts apart that had to be changed."""
    if re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", text, re.ASCII):
        return text
    last = re.sub(r"[^A-Za-z0-9-]+", "_", text.rstrip("/").rpartition("/")[2]).strip("_-")[:32]
    return f"{last}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}".lstrip("_")
