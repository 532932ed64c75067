"""Lists a package's releases, as pip sees them with the user's settings. Yanked releases are left out."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Sequence

from packaging.version import Version

from runner.config.secrets import without_credentials
from runner.errors import UsageError
from runner.stacks import pip_settings, resolve
from runner.stacks.specs import StackSpec


def places_of(spec: StackSpec) -> list[str]:
    """pip's options for the indexes and folders that a stack's requirements file and `torch_index` add."""
    settings = pip_settings.read()
    installer, _ = resolve.installer_for(spec, settings)
    return [place for place in installer.pip.indexes if place not in settings.indexes]


def between(package: str, low: Version, high: Version, pre: bool, places: Sequence[str] = ()) -> list[str]:
    """Lists the releases between two, in order and without the ends. Raises UsageError if pip cannot.

    Builds of one release, such as 2.13.0+cpu, count once. `places` are from `places_of`.
    """
    return [name for name in after(package, low, pre, places) if Version(name) < _without_build(high)]


def after(package: str, low: Version, pre: bool, places: Sequence[str] = ()) -> list[str]:
    """Lists the releases that are newer than `low`, as `between` does."""
    versions = {_without_build(Version(text)) for text in _available_versions(package, pre, places)}
    return [str(version) for version in sorted(versions) if version > _without_build(low)]


def _available_versions(package: str, pre: bool, places: Sequence[str]) -> list[str]:
    command = [sys.executable, "-m", "pip", "index", "versions", package, *places]
    command += ["--ignore-requires-python", "--disable-pip-version-check", "--no-input"]
    if pre:
        command.append("--pre")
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
