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
    """pip's settings, as options and environment variables for uv."""

    indexes: list[str] = field(default_factory=list)  # where packages come from
    connection: list[str] = field(default_factory=list)  # how to reach them
    constraints: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def read() -> PipSettings:
    """Read the user's pip settings. pip itself is asked, since it merges files and variables by its own rules."""
    result = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    if result.returncode:
        raise UsageError(f"pip cannot read its settings. Mend them first:\n{(result.stdout + result.stderr).strip()}")
    return translate(result.stdout)


def translate(listing: str) -> PipSettings:
    """Translate the output of `pip config list`."""
    lines = [line.partition("=") for line in listing.splitlines()]
    settings: dict[str, str] = {}
    for section in _SECTIONS:
        for key, _, value in lines:
            if key.startswith(f"{section}."):
                name = key.removeprefix(f"{section}.")
                settings[_ALIASES.get(name, name)] = ast.literal_eval(value)

    def options(name: str, flag: str) -> list[str]:
        return [f"{flag}={value}" for value in settings.get(name, "").split()]

    variables = {"cert": ["SSL_CERT_FILE"], "client-cert": ["SSL_CLIENT_CERT"], "proxy": ["HTTP_PROXY", "HTTPS_PROXY"]}
    environment: dict[str, str] = {}
    for setting, names in variables.items():
        if settings.get(setting):
            environment |= dict.fromkeys(names, settings[setting])
    if settings.get("timeout"):
        environment["UV_HTTP_TIMEOUT"] = str(round(float(settings["timeout"])))
    indexes = options("index-url", "--index-url")
    indexes += options("extra-index-url", "--extra-index-url")
    indexes += options("find-links", "--find-links")
    if settings.get("no-index", "").lower() in _TRUE:
        indexes.append("--no-index")
    return PipSettings(
        indexes=indexes,
        connection=options("trusted-host", "--allow-insecure-host"),
        constraints=options("constraint", "--constraints"),
        environment=environment,
    )
