"""Lists, counts and sizes, as a sentence has them."""

from __future__ import annotations

from collections.abc import Iterable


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
