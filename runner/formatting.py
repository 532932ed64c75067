"""Formats lists, counts, sizes and program output for use in messages."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

_CONTROL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f]+|\x1b")


def listing(items: Iterable[object], last: str = "and") -> str:
    """Join items as a sentence would: "a, b and c"."""
    words = [str(item) for item in items]
    if len(words) <= 1:
        return "".join(words)
    return f"{', '.join(words[:-1])} {last} {words[-1]}"


def short_listing(items: Sequence[object], most: int) -> str:
    """Join at most so many items, and count the rest: "a, b and 3 more"."""
    if len(items) <= most:
        return listing(items)
    return listing([*items[:most], f"{len(items) - most} more"])


def count(number: int, noun: str) -> str:
    """Format a number with its noun: "1 cell", "1,200 cells"."""
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def percent(fraction: float, digits: int = 2) -> str:
    """Format a fraction with so many significant digits, and never with an exponent: "0.24%", "150%"."""
    rounded = Decimal(f"{100 * fraction:.{digits}g}")
    return f"{rounded:f}%"


def size(number: float) -> str:
    """Format a number of bytes in the largest unit that fits: "1.5 GiB"."""
    power = next((power for power in (3, 2, 1) if abs(number) >= 1024**power), 0)
    unit = ("B", "KiB", "MiB", "GiB")[power]
    scaled = number / 1024**power
    if abs(scaled) < 100:
        return f"{scaled:.3g} {unit}"
    return f"{scaled:,.0f} {unit}"


def strip_control_codes(printed: str) -> str:
    """Strip colours and other terminal control codes from a program's output."""
    return _CONTROL_CODES.sub("", printed)


def slug(text: str) -> str:
    """Make a short, safe file name from any text. If the text had to change, a hash keeps the name unique."""
    if re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", text, re.ASCII):
        return text
    last_part = text.rstrip("/").rpartition("/")[2]
    readable = re.sub(r"[^A-Za-z0-9-]+", "_", last_part).strip("_-")[:32]
    short_hash = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return f"{readable}_{short_hash}".lstrip("_")


def duration(seconds: float) -> str:
    """A time such as `12.3 ms` or `4.5 s`."""
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"
