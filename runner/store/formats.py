"""Every stored file names its format. One from a later release is refused, and never taken for a damaged one."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from runner.errors import UsageError
from runner.protocol.version import FORMAT


def load(path: Path) -> dict[str, Any]:
    """Reads a stored JSON file. Raises OSError or ValueError if it is missing or damaged."""
    return checked(json.loads(path.read_bytes()), path)


def checked(fields: Any, path: Path) -> dict[str, Any]:
    """The fields of a stored record. Raises `UsageError` if they are of a later format."""
    if not isinstance(fields, dict) or not isinstance(found := fields.get("format", FORMAT), int):
        raise ValueError(f"{path.name} is no record of a run")
    if found > FORMAT:
        raise UsageError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade the runner.")
    return fields
