"""Keeps tokens out of everything that is stored or printed."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from runner.protocol.redaction import SECRET_NAME, TOKEN_IN_QUERY

HIDDEN = "YOUR_SECRET"  # in a command that is shown


def without_credentials(text: str) -> str:
    """Remove the login from each URL in a text, and hide any token in its query."""
    return TOKEN_IN_QUERY.sub(rf"\1{HIDDEN}", re.sub(r"(https?://)[^/\s]+@", r"\1", text))


def mask_override(key: str, value: str) -> str:
    """Make an override's value safe to print, by hiding any secret that it or a URL in it holds."""
    if SECRET_NAME.search(key.rpartition(".")[2]) and (".env." in key or ".k8s." not in key):
        return HIDDEN

    def hide(pair: re.Match[str]) -> str:
        return f"{pair[1]}{HIDDEN}" if SECRET_NAME.search(pair[2]) and pair[2] != "key" else pair[0]

    inline = re.sub(r"""((\w+)["']?\s*:\s*)("[^"]*"|'[^']*'|[^,{}\[\]]+)""", hide, value)
    return re.sub(r"(https?://[^?\s]+\?)[^\s#,}]+", rf"\1{HIDDEN}", without_credentials(inline))


def mask_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Make environment variables safe to store. A secret becomes a few bits of its hash, so a change still shows."""
    safe = {}
    for name, value in variables.items():
        if SECRET_NAME.search(name):
            safe[name] = f"(secret {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]})"
        else:
            safe[name] = without_credentials(value)
    return safe
