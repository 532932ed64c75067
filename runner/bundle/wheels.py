"""Fetches or builds the wheel of each locked package, for a bundle's Python."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename

from runner.bundle import target as targets
from runner.config.secrets import without_credentials
from runner.errors import UsageError
from runner.stacks.interpreter import Interpreter
from runner.stacks.pip_settings import PipSettings

_AT_ONCE = 4
_ERROR_LINES = 8


@dataclass(frozen=True)
class WheelFetcher:
    """Runs pip, since uv cannot save the wheels that it fetches."""

    pip: PipSettings
    target: Interpreter

    def fetch_all(self, folders: Mapping[str, Path]) -> None:
        """Put each requirement's wheel into its folder. Raises UsageError if one has none for the target."""
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(self._fetch, folders.keys(), folders.values()))

    def _fetch(self, requirement: str, folder: Path) -> None:
        exact = requirement if " @ " in requirement else requirement.replace("==", "===", 1)  # == takes any +local
        platforms = [f"--platform={tag}" for tag in targets.platform_tags(self.target)]
        for_the_target = [f"--python-version={self.target.version}", "--implementation=cp", *platforms]
        with tempfile.TemporaryDirectory() as scratch:
            result = self._pip(["download", "--only-binary=:all:", *for_the_target, f"--dest={scratch}", exact])
            if not any(Path(scratch).glob("*.whl")):  # DeepSpeed, for one, is published only as source
                result = self._pip(["wheel", "--use-pep517", f"--wheel-dir={scratch}", exact])
            wheel = next(Path(scratch).glob("*.whl"), None)
            name = without_credentials(requirement)
            if wheel is None:
                reason = "\n".join(without_credentials(result.stderr).splitlines()[-_ERROR_LINES:])
                raise UsageError(f"{name} can be neither fetched nor built. Pin another version:\n{reason}")
            if self._tags().isdisjoint(parse_wheel_filename(wheel.name)[3]):
                raise UsageError(
                    f"{name} has no wheel for Python {self.target.version} on {targets.platform_tags(self.target)[0]}, "
                    f"and here it builds as {wheel.name}. Make the bundle on a machine like that one."
                )
            folder.mkdir(parents=True, exist_ok=True)
            shutil.move(wheel, folder / wheel.name)

    def _tags(self) -> set[Tag]:
        major, minor = map(int, self.target.version.split(".")[:2])
        platforms = targets.platform_tags(self.target)
        python = f"cp{major}{minor}"
        return {*cpython_tags((major, minor), [python], platforms), *compatible_tags((major, minor), python, platforms)}

    def _pip(self, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
        inherited = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
        return subprocess.run(
            [sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-input", *self.pip.indexes],
            env=inherited | self.pip.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
