"""Errors that are the user's or the machine's, kept apart from the runner's own crashes."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable

BAD_USAGE = 2  # the exit status of a UsageError


class UsageError(Exception):
    """Bad usage or config. The message says what, why and what to do, and is shown without a traceback."""


class MachineError(Exception):
    """A fault of the machine, such as a full disk or a killed tool. Repeating the command may work."""


def nearest(name: object, names: list[str]) -> str | None:
    """Find the valid name that a mistyped one most resembles. None if none is close."""
    matches = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    return matches[0] if matches else None


def choose_from(unknown: object, choices: Iterable[object], prefix: str = "") -> str:
    """Word the advice for an unknown name: the nearest valid choice, then all of them."""
    names = [str(choice) for choice in choices]
    closest = nearest(unknown, names)
    all_choices = f"Choose from: {', '.join(names)}."
    return f"Did you mean {prefix}{closest}? {all_choices}" if closest else all_choices


def require_a_cell(pattern: str, ids: list[str], given_as: str) -> None:
    """Raise UsageError unless the glob `pattern` matches a cell id. `given_as` names the option in the message."""
    if not fnmatch.filter(ids, pattern):
        closest = nearest(pattern, ids)
        hint = f"Did you mean {closest}?" if closest else "`plan` lists a sweep's cells, and verdict.json a run's."
        raise UsageError(f"{given_as}{pattern} matches no cell. {hint}")
