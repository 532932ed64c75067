"""Remembers what exact pins last resolved to, so that stacks which are built can be used with no network."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from runner.config.record import Record, digest
from runner.errors import UsageError
from runner.protocol.files import write_atomically
from runner.stacks import cache, pins, resolve
from runner.stacks.installer import NetworkError
from runner.stacks.pip_settings import PipSettings
from runner.stacks.resolve import Resolved
from runner.stacks.specs import StackSpec
from runner.store.manifest import Lock

_FILE = "lock.json"
_FROM_MEMORY = "the package index cannot be reached, so the pins resolve as they last did."


class _Stored(Record):
    lock: Lock
    fixed: dict[str, str]
    warnings: list[str]
    forced: bool
    listed: list[str]


def resolve_or_recall(
    spec: StackSpec, defaults: Mapping[str, str], pip: PipSettings, baseline: Resolved | None
) -> Resolved:
    """Resolve a stack, or recall its last lock if the index cannot be reached.

    `latest` and git refs are never recalled, since an old answer would qualify something other than what was named.
    """
    all_pins = [*spec.pins.values(), *(pins.parse(name, value, "stack") for name, value in defaults.items() if value)]
    if any(pin.kind in ("latest", "url") for pin in all_pins):
        return resolve.resolve(spec, defaults, pip, baseline)
    python = spec.base.digest if spec.base else resolve.own_python()
    key = digest(
        [replace(spec, env={}).identity(), python, dict(defaults), baseline.lock.model_dump() if baseline else None]
    )
    try:
        resolved = resolve.resolve(spec, defaults, pip, baseline)
    except NetworkError:
        if recalled := _recall(key, spec):
            return recalled
        raise
    _remember(key, resolved)
    return resolved


def _remember(key: str, resolved: Resolved) -> None:
    stored = _Stored(
        lock=resolved.lock,
        fixed=resolved.fixed,
        warnings=resolved.warnings,
        forced=resolved.forced,
        listed=sorted(resolved.listed),
    )
    with contextlib.suppress(OSError, UsageError):  # the cache may be another user's
        write_atomically(cache.ensure("locks", key, lambda folder: None) / _FILE, stored.model_dump_json())


def _recall(key: str, spec: StackSpec) -> Resolved | None:
    folder = cache.find("locks", key)
    if folder is None:
        return None
    try:
        stored = _Stored.model_validate_json((folder / _FILE).read_bytes())
    except (OSError, ValueError):
        return None
    warnings = [*stored.warnings, _FROM_MEMORY]
    return Resolved(spec, stored.lock, stored.fixed, warnings, stored.forced, frozenset(stored.listed))
