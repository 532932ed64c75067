"""Takes the values of secret variables out of what a library printed."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|APIKEY|(^|[_.])(KEY|PAT))($|_)", re.IGNORECASE)
TOKEN_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:token|key|sig|signature|credential|password|secret)=)([^\s&#]+)", re.IGNORECASE
)
_IN_A_URL = re.compile(r"https?://(?:[^/\s:]*:)?([^/\s]+)@")
_SHORTEST = 8  # a shorter value is a switch, and would hide ordinary words


def redact(path: Path, variables: Mapping[str, str]) -> None:
    """Overwrites in a file the secrets that those variables hold.

    It works in place and keeps the length, since a log can be larger than memory.
    """
    secret = [value for name, value in variables.items() if SECRET_NAME.search(name)]
    secret += [password for value in variables.values() for password in _IN_A_URL.findall(value)]
    secret += [token for value in variables.values() for _, token in TOKEN_IN_QUERY.findall(value)]
    values = {os.fsencode(value) for value in secret if len(value) >= _SHORTEST}
    if not values or path.is_symlink() or not path.is_file() or not path.stat().st_size:
        return
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        for value in values:
            position = -1
            while (position := text.find(value, position + 1)) >= 0:
                os.pwrite(file.fileno(), b"*" * len(value), position)
