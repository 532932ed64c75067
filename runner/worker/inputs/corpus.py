"""Made-up text from a small grammar, so that a tiny model has something to learn and nothing is downloaded."""

from __future__ import annotations

import random
from collections.abc import Iterator

_WHO = ["the cook", "a sailor", "my aunt", "the old judge", "one child", "her rival", "a quiet monk", "the miller"]
_DOES = ["carries", "paints", "weighs", "hides", "mends", "sells", "counts", "borrows"]
_KIND = ["green", "heavy", "broken", "wooden", "stolen", "tiny", "frozen", "golden"]
_WHAT = ["kettles", "maps", "ladders", "clocks", "baskets", "lamps", "violins", "boxes"]
_WHERE = ["by the river", "at dawn", "in the cellar", "on the roof", "after supper", "near the gate"]


def documents(seed: str, shifted: bool) -> Iterator[str]:
    """Endless short texts. Shifted ones hold a form that pretraining never shows, as fine-tuning data does."""
    draw = random.Random(seed)

    def pick(words: list[str]) -> str:
        return words[int(draw.random() * len(words))]  # `random` alone is promised to be stable across Pythons

    while True:
        goods = f"{2 + int(draw.random() * 8)} {pick(_KIND)} {pick(_WHAT)}"
        if shifted and draw.random() < 0.5:
            yield f"who {pick(_DOES)} {goods}? {pick(_WHO)} does.\n"
        else:
            yield f"{pick(_WHO)} {pick(_DOES)} {goods} {pick(_WHERE)}.\n"
