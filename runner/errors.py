"""The user's mistakes and the machine's troubles, as types apart from our own crashes."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage or config. The message says what, why and what to do, and is shown without a traceback."""


class MachineError(Exception):
    """A full disk, or a tool that was killed. The same command may work when it is repeated."""


def nearest(given: object, names: list[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0.5)), None)


def choose_from(given: object, choices: Iterable[object], prefix: str = "") -> str:
    """The cure for an unknown name: the nearest valid choice, then all of them."""
    names = [str(choice) for choice in choices]
    close = nearest(given, names)
    listed = f"Choose from: {', '.join(names)}."
    return f"Did you mean {prefix}{close}? {listed}" if close else listed


def require_a_cell(pattern: str, ids: list[str], given_as: str) -> None:
    if not fnmatch.filter(ids, pattern):
        close = nearest(pattern, ids)
        hint = f"Did you mean {close}?" if close else "`plan` lists a sweep's cells, and verdict.json a run's."
        raise UsageError(f"{given_as}{pattern} matches no cell. {hint}")
