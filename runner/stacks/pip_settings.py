"""The user's pip settings, as arguments for uv, which does not read them."""

from __future__ import annotations

import ast
import subprocess
import sys
from dataclasses import dataclass, field

from runner.errors import UsageError

_SECTIONS = ("global", "install", ":env:")  # later ones win
_ALIASES = {"pypi-url": "index-url", "default-timeout": "timeout"}
_TRUE = ("1", "true", "yes", "on")


@dataclass(frozen=True)
class PipSettings:
    indexes: list[str] = field(default_factory=list)  # where packages come from
    connection: list[str] = field(default_factory=list)  # how to reach them
    constraints: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def read() -> PipSettings:
    """Asks pip itself, since it merges several files and the environment by rules of its own."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    if listed.returncode:
        raise UsageError(f"pip cannot read its settings. Mend them first:\n{(listed.stdout + listed.stderr).strip()}")
    return translate(listed.stdout)


def translate(listing: str) -> PipSettings:
    lines = [line.partition("=") for line in listing.splitlines()]
    settings: dict[str, str] = {}
    for section in _SECTIONS:
        for key, _, value in lines:
            if key.startswith(f"{section}."):
                name = key.removeprefix(f"{section}.")
                settings[_ALIASES.get(name, name)] = ast.literal_eval(value)

    def each(name: str, flag: str) -> list[str]:
        return [f"{flag}={value}" for value in settings.get(name, "").split()]

    variables = {"cert": ["SSL_CERT_FILE"], "client-cert": ["SSL_CLIENT_CERT"], "proxy": ["HTTP_PROXY", "HTTPS_PROXY"]}
    environment = {target: settings[name] for name in variables if settings.get(name) for target in variables[name]}
    if settings.get("timeout"):
        environment["UV_HTTP_TIMEOUT"] = str(round(float(settings["timeout"])))
    return PipSettings(
        indexes=[
            *each("index-url", "--index-url"),
            *each("extra-index-url", "--extra-index-url"),
            *each("find-links", "--find-links"),
            *(["--no-index"] if settings.get("no-index", "").lower() in _TRUE else []),
        ],
        connection=each("trusted-host", "--allow-insecure-host"),
        constraints=each("constraint", "--constraints"),
        environment=environment,
    )
