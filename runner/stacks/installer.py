"""Resolves, installs and builds packages with uv."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from runner.config.secrets import without_credentials
from runner.errors import MachineError, UsageError
from runner.protocol import parent_death
from runner.stacks import placeholder_wheels, pooled_index
from runner.stacks.interpreter import Interpreter
from runner.stacks.pip_settings import PipSettings

# Variables that would point uv at another environment, or make DeepSpeed's build compile or fail.
_MISLEADING = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "UV_PYTHON", "UV_SYSTEM_PYTHON", "DS_ACCELERATOR")
_GLIBC_MINORS = (17, 28, *range(31, 41))  # those that uv has a name for


class InstallerError(Exception):
    """uv failed. The message is its own, shortened and without credentials."""


class NetworkError(UsageError):
    """uv could not reach an index, or got no steady answer from it, which says nothing about the pins."""


@dataclass(frozen=True)
class Resolution:
    """What `uv pip compile` gave: the lines of a requirements file, and its warnings about yanked releases."""

    lines: list[str]
    warnings: list[str]

    def versions(self) -> dict[str, str]:
        """Return the version of each package that comes from an index."""
        return _versions("\n".join(self.lines))


@dataclass(frozen=True)
class Installer:
    """Runs uv for the interpreter `python`, with the user's pip settings.

    Its methods raise InstallerError if uv fails, NetworkError if it reaches no index, and MachineError if it is killed
    or the disk is full.
    """

    pip: PipSettings
    python: str
    target: tuple[str, ...] = ()  # another interpreter to choose wheels for

    def for_interpreter(self, other: Interpreter) -> Installer:
        """Return a copy that chooses wheels for an interpreter that uv cannot run, such as one in an image."""
        glibc_minor = int(other.glibc.split(".")[1]) if other.glibc else None
        if glibc_minor:
            known_minor = max((minor for minor in _GLIBC_MINORS if minor <= glibc_minor), default=_GLIBC_MINORS[0])
            platform = f"{other.machine}-manylinux_2_{known_minor}"
        else:
            platform = f"{other.machine}-unknown-linux-musl"
        return replace(self, target=(f"--python-version={other.version}", f"--python-platform={platform}"))

    def looking_in(self, *places: str) -> Installer:
        """Return a copy with more index options. A new --index-url replaces the old one."""
        kept = self.pip.indexes
        if any(place.startswith("--index-url") for place in places):
            kept = [place for place in kept if not place.startswith("--index-url")]
        return replace(self, pip=replace(self.pip, indexes=list(dict.fromkeys([*kept, *places]))))

    def assuming_installed(self, versions: Mapping[str, str], scratch: Path) -> Installer:
        """Return a copy that can resolve to these versions though no index has them, such as a vendor's torch."""
        placeholder_wheels.write(versions, scratch)
        # The build of an sdist needs a real setuptools, so it must pass over the placeholders.
        not_for_builds = scratch / "not-for-builds.txt"
        placeholders = [wheel.name.split("-") for wheel in scratch.glob("*.whl")]
        not_for_builds.write_text("".join(f"{name}!={version}\n" for name, version, *_ in placeholders), "utf-8")
        constraints = [*self.pip.constraints, f"--build-constraints={as_url(not_for_builds)}"]
        installer = replace(self, pip=replace(self.pip, constraints=constraints))
        return installer.looking_in(f"--find-links={as_url(scratch)}")

    def with_environment(self, variables: Mapping[str, str]) -> Installer:
        """Return a copy that runs uv with more environment variables."""
        return replace(self, pip=replace(self.pip, environment={**self.pip.environment, **variables}))

    def resolve(
        self, requirements: Sequence[str], *options: str, overrides: Sequence[str] = (), keep: Sequence[str] = ()
    ) -> Resolution:
        """Resolve requirements to exact versions. `keep` holds versions to prefer wherever they are allowed."""
        with tempfile.TemporaryDirectory() as scratch:
            wanted, forced, output = (Path(scratch, name) for name in ("wanted.in", "forced.in", "resolved.txt"))
            for path, lines in ((wanted, requirements), (forced, overrides), (output, keep)):
                path.write_text("\n".join(lines), encoding="utf-8")
            arguments = [str(wanted), *options, *self.pip.constraints, "--no-header", "--no-annotate"]
            if overrides:
                arguments.append(f"--overrides={as_url(forced)}")
            arguments += [f"--output-file={output}", f"--python={self.python}", *self.target, *self._sources()]
            stderr = self._run("pip", "compile", *arguments)
            resolved = [line for line in output.read_text(encoding="utf-8").splitlines() if line.strip()]
        return Resolution(resolved, re.findall(r"^warning: (.*yanked.*)$", stderr, re.MULTILINE))

    def create(self, folder: Path, requirements: str) -> None:
        """Create a virtual environment, and install exactly `requirements` into it."""
        self._run("venv", "--no-project", f"--python={self.python}", str(folder))
        self._install(requirements, f"--python={folder / 'bin' / 'python'}")

    def stage(self, folder: Path, requirements: str, python_version: str, home: Path) -> None:
        """Install packages into `folder`, laid out as a virtual environment that will later be at `home`."""
        packages = folder / f"lib/python{'.'.join(python_version.split('.')[:2])}/site-packages"
        for subfolder in (packages, folder / "bin"):
            subfolder.mkdir(parents=True, exist_ok=True)
        self._install(requirements, f"--python={self.python}", f"--target={packages}", *self.target)
        for script in packages.glob("bin/*"):
            first, newline, rest = script.read_bytes().partition(b"\n")
            if first.startswith(b"#!") and b"python" in first:
                first = b"#!" + bytes(home / "bin" / "python")
            (folder / "bin" / script.name).write_bytes(first + newline + rest)
            (folder / "bin" / script.name).chmod(0o755)
            script.unlink()

    def _install(self, requirements: str, *where: str) -> None:
        """The servers of one index can disagree for a while on a new release, which says nothing about the pins."""
        if not requirements:
            return
        problem = ""
        for refresh in ((), ("--refresh",), ("--refresh",)):
            try:
                self._install_once(requirements, *where, *refresh)
            except InstallerError as error:
                problem = str(error)
                if "there is no version of" not in problem:
                    raise
            else:
                return
        raise NetworkError(
            "The index no longer lists a release that it had. Repeat the command, and if it stays so use a new "
            f"out=:\n{problem}"
        )

    def _install_once(self, requirements: str, *options: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            wanted = Path(scratch, "wanted.txt")
            # `==2.13.0` also matches 2.13.0+cpu, and `===` does not.
            wanted.write_text(re.sub(r"(?m)^([\w.-]+)==", r"\1===", requirements), encoding="utf-8")
            pool = self._pool_indexes(_versions(requirements), Path(scratch).resolve())
            self._run("pip", "install", "--no-deps", *options, "-r", str(wanted), *pool, *self._sources())

    def _pool_indexes(self, versions: Mapping[str, str], scratch: Path) -> list[str]:
        """The option that lets uv choose among the wheels of every index. It must come before the other indexes."""
        extra = [place.partition("=")[2] for place in self.pip.indexes if place.startswith("--extra-index-url")]
        if not versions or not extra or "--no-index" in self.pip.indexes:
            return []
        wanted = scratch / "versions.txt"
        placeholders = scratch / "placeholders"
        pool = scratch / "pool"
        placeholders.mkdir()
        pool.mkdir()
        wanted.write_text("".join(f"{name}==={version}\n" for name, version in versions.items()), encoding="utf-8")
        placeholder_wheels.write(
            versions, placeholders
        )  # or the first package that an index lacks would end its listing

        def offer(number: int, index: Sequence[str]) -> pooled_index.Offer:
            pylock = scratch / f"pylock.{number}.toml"
            self._run(
                *("pip", "compile", str(wanted), "--no-deps", "--no-header", f"--output-file={pylock}"),
                *(f"--python={self.python}", *self.target, *self.pip.connection),
                *(*index, f"--find-links={as_url(placeholders)}"),
            )
            return pooled_index.offer_in(pylock.read_text(encoding="utf-8"), placeholders)

        main = [place for place in self.pip.indexes if place.startswith("--index-url")]
        indexes = [[f"--index-url={url}"] for url in extra]
        indexes.append(main)
        pooled_index.write([offer(number, index) for number, index in enumerate(indexes)], pool)
        return [f"--extra-index-url={as_url(pool)}"]

    def build_wheel(self, source: Path, into: Path) -> None:
        """Build a wheel from a source folder or an sdist."""
        self._run("build", "--wheel", f"--python={self.python}", f"--out-dir={into}", str(source), *self._sources())

    def _sources(self) -> list[str]:
        # pip takes the best version from any index, where uv would stop at the first that knows the name.
        return [*self.pip.indexes, *self.pip.connection, "--index-strategy=unsafe-best-match"]

    def _run(self, *arguments: str) -> str:
        inherited = {name: value for name, value in os.environ.items() if name not in _MISLEADING}
        quiet = {"UV_NO_PROGRESS": "1", "NO_COLOR": "1", "UV_NO_WRAP": "1", "UV_PYTHON_DOWNLOADS": "never"}
        result = subprocess.run(
            # A project in the working directory must not lend the stack its own indexes or overrides.
            [find_uv_bin(), *arguments, "--no-config"],
            env={**inherited, **self.pip.environment, **quiet, "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            # If uv outlived a killed controller, it would write into the next build.
            preexec_fn=functools.partial(parent_death.die_with_parent, os.getpid()),
        )
        if result.returncode < 0:  # which must not read as pins that conflict
            raise MachineError(f"uv was ended by signal {-result.returncode}. Repeat the command.")
        if result.returncode and re.search("No space left on device|Disk quota exceeded", result.stderr):
            raise MachineError("The disk is full. Make room, as with `cache prune`, and repeat the command.")
        if result.returncode and "error sending request for url" in result.stderr:
            raise NetworkError(
                "A package index cannot be reached. Check the network and pip's settings, or bring the packages in a "
                f"`bundle`:\n{_shorten_error(without_credentials(result.stderr))}"
            )
        if result.returncode:
            raise InstallerError(_shorten_error(without_credentials(result.stderr)))
        return result.stderr


def as_url(path: Path) -> str:
    """Write a path as a file URL, because uv splits the values of some options at spaces and commas."""
    return path.absolute().as_uri()


def _versions(requirements: str) -> dict[str, str]:
    """Those of the packages that come from an index."""
    pinned = re.findall(r"(?m)^([\w.-]+)==(\S+)$", requirements)
    return {canonicalize_name(name): version for name, version in pinned}


def _shorten_error(stderr: str) -> str:
    """Keeps the start and the end of a long failure, and no frames of a build's traceback."""
    without_frames = re.sub(
        r"^( *)Traceback \(most recent call last\):\n(\1 +.*\n|\n)*", "", stderr, flags=re.MULTILINE
    )
    lines = [
        line for line in without_frames.splitlines() if line.strip() and not line.startswith(("warning:", "Using "))
    ]
    return "\n".join(lines if len(lines) <= 16 else [*lines[:6], "  ...", *lines[-10:]])
