"""Measures what a config's `${...}` would expand to, before OmegaConf, which has no limit, expands them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from runner.config.document import MAX_DEPTH, MOST_BYTES, MOST_VALUES, Keys
from runner.errors import UsageError

MOST_INTERPOLATIONS = 10_000
_LIMITS = {"interpolations": MOST_INTERPOLATIONS, "values": MOST_VALUES, "characters": MOST_BYTES}
# The key in ${a.b}, ${..b}, ${a[0]} or ${oc.select:a.b}. Of ${a.${b}} it is `a`, which holds whatever is meant.
_REFERENCE = re.compile(r"""\$\{\s*(?:(?P<resolver>[\w.]+):\s*['"]?)?(?P<dots>\.*)(?P<key>[^${}:,'"\s]*)""")


def check_text(text: str, where: str) -> None:
    """Refuses a file or an override whose `${...}` OmegaConf would be slow even to parse."""
    if text.count("${") > MOST_INTERPOLATIONS:
        raise UsageError(
            f"{where} has over {MOST_INTERPOLATIONS:,} ${{...}}, which is the limit. Write the values out."
        )
    depth = 0
    for token in re.findall(r"\$\{|[][{}]", text):
        if token == "${" or (depth and token in "[{"):
            depth += 1
        elif depth:
            depth -= 1
        if depth > MAX_DEPTH:
            raise UsageError(f"{where}: a ${{...}} nests deeper than the limit of {MAX_DEPTH}. Write the value out.")


def check(config: Any, where: str) -> None:
    """Refuses a config, given as plain unresolved values, that would expand past the limits."""
    sizes: dict[Keys, Counter[str]] = {}

    def size_of(keys: Keys, value: Any, followed: int) -> Counter[str]:
        if keys in sizes:  # measured already, or being measured: a cycle, which OmegaConf reports
            return sizes[keys]
        name = ".".join(keys) or "the config"
        if followed > MAX_DEPTH:
            raise UsageError(f"{where}: {name} ends a chain of over {MAX_DEPTH} ${{...}}. Write the value out.")
        sizes[keys] = Counter()
        size = Counter(values=1)
        for key, child in _children(value).items():
            size += size_of((*keys, key), child, followed)
        if isinstance(value, str):
            size += Counter(characters=len(value), interpolations=value.count("${"))
            for target_keys, target in _targets(config, keys, value):
                size += size_of(target_keys, target, followed + 1)
        for unit, limit in _LIMITS.items():
            if size[unit] > limit:
                raise UsageError(
                    f"{where}: with each ${{...}} filled in, {name} has over {limit:,} {unit}, which is the limit. "
                    "Repeat less."
                )
        sizes[keys] = size
        return size

    size_of((), config, 0)


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(key): child for key, child in value.items()}
    return {str(index): child for index, child in enumerate(value)} if isinstance(value, list) else {}


def _targets(config: Any, keys: Keys, text: str) -> Iterator[tuple[Keys, Any]]:
    """Yield the key path and the value that each ${...} in `text` refers to. `keys` is where `text` is."""
    for reference in _REFERENCE.finditer(text):
        if reference["resolver"] in ("oc.env", "by_device"):
            continue
        start = keys[: -len(reference["dots"])] if reference["dots"] else ()
        reached: Keys = ()
        value = config
        for key in (*start, *re.findall(r"[^.\[\]]+", reference["key"])):
            if not isinstance(value, (dict, list)):  # another interpolation, which stands for all that is below it
                break
            reached = (*reached, key)
            value = _child(value, key)
        yield reached, value


def _child(parent: dict[Any, Any] | list[Any], key: str) -> Any:
    if isinstance(parent, dict):
        return parent.get(key)
    return parent[int(key)] if re.fullmatch(r"[0-9]{1,9}", key) and int(key) < len(parent) else None
