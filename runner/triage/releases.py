"""Lists a package's releases, as pip sees them with the user's settings. Yanked releases are left out."""

from __future__ import annotations

import re
import subprocess
import sys

from packaging.version import Version

from runner.config.secrets import without_credentials
from runner.errors import UsageError


def between(package: str, low: Version, high: Version, pre: bool, index: str | None = None) -> list[str]:
    """Lists the releases between two, in order and without the ends. Raises UsageError if pip cannot.

    Builds of one release, such as 2.13.0+cpu, count once. `index` is a further index URL or a folder of wheels.
    """
    return [name for name in after(package, low, pre, index) if Version(name) < _without_build(high)]


def after(package: str, low: Version, pre: bool, index: str | None = None) -> list[str]:
    """Lists the releases that are newer than `low`, as `between` does."""
    versions = {_without_build(Version(text)) for text in _available_versions(package, pre, index)}
    return [str(version) for version in sorted(versions) if version > _without_build(low)]


def _available_versions(package: str, pre: bool, index: str | None) -> list[str]:
    command = [sys.executable, "-m", "pip", "index", "versions", package]
    command += ["--ignore-requires-python", "--disable-pip-version-check", "--no-input"]
    if pre:
        command.append("--pre")
    if index:
        option = "--extra-index-url" if "://" in index else "--find-links"
        command.append(f"{option}={index}")
    result = subprocess.run(command, capture_output=True, text=True)
    match = re.search(r"^Available versions: (.*)$", result.stdout, re.MULTILINE)
    if match is None:
        last_line = without_credentials(result.stderr.strip().rpartition("\n")[2])
        raise UsageError(
            f"pip cannot list the releases of {package} ({last_line}). Check its index, and repeat the command."
        )
    return match[1].split(", ")


def _without_build(version: Version) -> Version:
    return Version(version.public)
