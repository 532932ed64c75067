"""Reads the value of `baseline.PACKAGE=` or `candidate.PACKAGE=`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import InvalidVersion, Version

from runner.config.secrets import without_credentials
from runner.errors import UsageError

_FORMS = "Give a version such as 0.18.3, latest, a git URL with @REF, a wheel, or the folder of a checkout."


@dataclass(frozen=True)
class Pin:
    """Where one package comes from: a version, the latest release, a URL or a local path."""

    package: str
    kind: Literal["version", "latest", "url", "local"]
    value: str
    key: str  # how the user would name it on the command line

    def __str__(self) -> str:
        return f"{self.key}={without_credentials(self.value)}"


def parse(package: str, typed: str, role: str) -> Pin:
    """Parse what the user typed after `ROLE.PACKAGE=`. Raises UsageError if it is no kind of pin."""
    key = f"{role}.{package}"
    text = typed.strip()
    if text.lower() == "latest":
        return Pin(package, "latest", "latest", key)
    if _is_version(version := text.lstrip("=")):
        return Pin(package, "version", version.removeprefix("v"), key)
    if url := _url(text):
        return Pin(package, "url", url, key)
    if text.startswith(("<", ">", "~=", "!=")):
        raise UsageError(f"{key}={typed} is a range. Only `upgrade` takes one, for a candidate. {_FORMS}")
    path = Path(text.removeprefix("file://")).expanduser().absolute()
    if path.is_dir() and not any((path / name).exists() for name in ("pyproject.toml", "setup.py")):
        raise UsageError(f"{key}={typed} has no pyproject.toml or setup.py. Name the top folder of a checkout.")
    if path.is_dir() or (path.is_file() and path.name.endswith((".whl", ".tar.gz"))):
        return Pin(package, "local", str(path), key)
    problem = "does not exist" if "/" in text and not path.exists() else "is not a pin"
    raise UsageError(f"{key}={without_credentials(typed)} {problem}. {_FORMS}")


def git_credentials(pins: list[Pin]) -> dict[str, str]:
    """Variables that give git the tokens typed into URLs, so that no lock has to hold them."""
    hosts = [match for pin in pins if (match := re.match(r"git\+(https?://[^/]+@[^/]+/)", pin.value))]
    variables = {"GIT_CONFIG_COUNT": str(len(hosts))} if hosts else {}
    for number, host in enumerate(hosts):
        variables[f"GIT_CONFIG_KEY_{number}"] = f"url.{host[1]}.insteadOf"
        variables[f"GIT_CONFIG_VALUE_{number}"] = without_credentials(host[1])
    return variables


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def _url(text: str) -> str | None:
    if scp := re.fullmatch(r"(?:git\+)?(\w+@[\w.-]+):(?!//)(.+)", text):
        return f"git+ssh://{scp[1]}/{scp[2]}"
    if text.startswith("git+") or re.match(r"https?://.*\.(whl|tar\.gz|zip)(#.*)?$", text):
        return text
    if re.match(r"(https?|ssh|git)://|file://.*@", text):
        return f"git+{text}"
    folder, _, ref = text.rpartition("@")
    if folder and not Path(text).expanduser().exists() and (Path(folder).expanduser() / ".git").exists():
        return f"git+{Path(folder).expanduser().absolute().as_uri()}@{ref}"
    return None
