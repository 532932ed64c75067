"""What an interpreter has installed, read by running it."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from runner.config.record import digest
from runner.errors import UsageError

_OLDEST = (3, 10)
_LISTING = """
import json, os, platform, site, sys, zlib
from importlib import metadata
print(json.dumps({
    "version": platform.python_version(),
    "platform": [platform.machine(), platform.libc_ver()[1]],
    "home": os.path.dirname(os.path.realpath(sys.executable)),
    "site": [path for path in sys.path if path in site.getsitepackages()],
    "installed": [
        [one.metadata["Name"], one.version, one.requires or [], zlib.crc32((one.read_text("RECORD") or "").encode())]
        for one in metadata.distributions(path=sys.argv[1:] or sys.path) if one.metadata["Name"]
    ],
}))
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python interpreter and its installed packages.

    `site` lists its site-packages folders. `versions` and `demands` give each package's version and requirements.
    `digest` changes whenever an installed package does. `glibc` is empty on musl. `path` is empty for one on another
    machine.
    """

    path: str
    version: str
    site: list[str]
    versions: dict[str, str]
    demands: dict[str, list[str]]
    digest: str
    machine: str
    glibc: str
    home: str = ""  # the folder of the real executable

    def pth(self) -> str:
        """Write the .pth file that makes its packages visible in another environment, editable ones included."""
        return "".join(f"import site; site.addsitedir({path!a})\n" for path in self.site)

    def unmet_demands(self) -> list[tuple[str, Requirement]]:
        """List each package whose requirement is installed at a version that it does not allow."""
        unmet = []
        for dependant, demand in self._applicable_demands():
            installed = self.versions.get(canonicalize_name(demand.name))
            if installed and not demand.specifier.contains(installed, prereleases=True):
                unmet.append((dependant, demand))
        return unmet

    def dependencies(self) -> set[str]:
        """The packages that another one needs."""
        return {canonicalize_name(demand.name) for _, demand in self._applicable_demands()}

    def _applicable_demands(self) -> Iterator[tuple[str, Requirement]]:
        markers = {"extra": "", "python_full_version": self.version, "python_version": self.version.rpartition(".")[0]}
        for dependant, demands in self.demands.items():
            for demand in filter(None, map(_requirement, demands)):
                if demand.marker is None or demand.marker.evaluate(markers):
                    yield dependant, demand


def locate(name_or_path: str, key: str) -> str:
    """Find the interpreter that a command, a path or an environment's folder names. `key` is for the error.

    Links are not followed, because a virtual environment is known by its own path.
    """
    path = Path(name_or_path).expanduser()
    executable = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if executable is None:
        raise UsageError(f"{key}={name_or_path} is not a Python interpreter. Name one, such as /opt/venv/bin/python.")
    return str(Path(executable).absolute())


def inspect(path: str, within: Sequence[str] = (), only: Path | None = None) -> Interpreter:
    """Run an interpreter to list its packages.

    `within` is the command that enters its container. `only` limits the list to one folder.
    """
    command = [*within, *listing_command(path)]
    if only:
        command.append(str(only))
    try:
        printed = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
    except OSError:
        printed = ""
    return parse_listing(path, printed)


def listing_command(path: str) -> list[str]:
    """Build the command that makes an interpreter print its version and packages as JSON."""
    return [path, "-I", "-B", "-c", _LISTING]


def parse_listing(path: str, printed: str) -> Interpreter:
    """Parse the output of `listing_command`. Raises UsageError unless it came from Python 3.10 or newer."""
    try:
        listing = json.loads(printed.splitlines()[-1])
        usable = tuple(map(int, listing["version"].split(".")[:2])) >= _OLDEST
    except (ValueError, IndexError, TypeError):
        usable = False
    if not usable:
        raise UsageError(f"{path} does not run as Python 3.10 or newer, which the worker needs. Name another.")
    # The first copy on the path is the one that is imported.
    installed = {canonicalize_name(name): rest for name, *rest in reversed(listing["installed"])}
    return Interpreter(
        path=path,
        version=listing["version"],
        site=listing["site"],
        versions={name: installed[name][0] for name in sorted(installed)},
        demands={name: installed[name][1] for name in sorted(installed)},
        digest=digest([listing["version"], installed]),
        machine=listing["platform"][0],
        glibc=listing["platform"][1],
        home=listing["home"],
    )


def _requirement(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None
