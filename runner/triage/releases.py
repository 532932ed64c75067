"""A package's releases, as pip sees them with the user's settings. It leaves out those that were yanked."""

from __future__ import annotations

import re
import subprocess
import sys

from packaging.version import Version

from runner.config.secrets import without_credentials
from runner.errors import UsageError


def between(package: str, low: Version, high: Version, pre: bool, index: str | None = None) -> list[str]:
    """In order, without the ends. Builds of one release, such as 2.13.0+cpu, count once."""
    places = [f"--{'extra-index-url' if '://' in index else 'find-links'}={index}"] if index else []
    options = ["--ignore-requires-python", "--disable-pip-version-check", "--no-input", *["--pre"] * pre, *places]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "index", "versions", package, *options], capture_output=True, text=True
    )
    if not (listed := re.search(r"^Available versions: (.*)$", done.stdout, re.MULTILINE)):
        said = without_credentials(done.stderr.strip().rpartition("\n")[2])
        raise UsageError(
            f"pip cannot list the releases of {package} ({said}). Check its index, and repeat the command."
        )
    versions = {Version(Version(text).public) for text in listed[1].split(", ")}
    return [str(version) for version in sorted(versions) if Version(low.public) < version < Version(high.public)]
