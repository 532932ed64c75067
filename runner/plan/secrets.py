"""Keeps tokens out of everything that is stored or printed."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from runner.worker.secrets import SECRET_NAME

HIDDEN = "YOUR_SECRET"  # in a command that is shown


def without_credentials(text: str) -> str:
    return re.sub(r"(https?://)[^/@\s]+@", r"\1", text)


def public(variables: Mapping[str, str]) -> dict[str, str]:
    """A secret keeps a few bits of digest, so that a change of it still shows."""
    return {
        name: f"(secret {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]})"
        if SECRET_NAME.search(name)
        else without_credentials(value)
        for name, value in variables.items()
    }
