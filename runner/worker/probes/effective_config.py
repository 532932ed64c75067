"""DeepSpeed's config as the engine holds it, with every default filled in."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Iterator
from typing import Any

from ...protocol.redaction import SECRET_NAME

_DEEPEST = 4


def of(engine: Any) -> str:
    """As the JSON text of one flat mapping, which a large run holds in far less memory than the mapping."""
    return json.dumps(dict(_flat(engine._config, ())), sort_keys=True)


def _flat(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    is_section = type(value).__module__.startswith("deepspeed") and not isinstance(value, enum.Enum)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None) if is_section else None
    if not fields or len(path) == _DEEPEST:
        plain = value.value if isinstance(value, enum.Enum) else value
        yield ".".join(path), re.sub(r" at 0x[0-9a-f]+", "", str(plain))[:200]
        return
    for name, item in fields.items():
        if not str(name).startswith("_") and not SECRET_NAME.search(str(name)):
            yield from _flat(item, (*path, str(name)))
