"""The Python that a bundle is for, which may be on another machine."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from runner.config.record import digest
from runner.errors import UsageError
from runner.stacks.interpreter import Interpreter

_LIST_COMMAND = "python3 -m pip list --format=freeze"
_MOST_BYTES = 1 << 20
_OLDEST_MINOR = 10
_OLDEST_GLIBC_MINOR = 17  # that uv can choose wheels for
_NAMED_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}  # by glibc's minor version


def describe(python_version: str | None, platform_tag: str | None, installed: Path | None) -> Interpreter:
    """Describe an interpreter from the options of `bundle`. What they leave out is as on this machine."""
    version = python_version or platform.python_version()
    parts = re.fullmatch(r"3\.([0-9]{1,3})(\.[0-9]{1,3})?", version)
    if not parts or int(parts[1]) < _OLDEST_MINOR:
        raise UsageError(f"--python-version {version} is not a Python from 3.{_OLDEST_MINOR} on. Write it as 3.12.")
    here = Interpreter(
        path="",
        version=version,
        site=[],
        versions={},
        demands={},
        digest="",
        machine=platform.machine(),
        glibc=platform.libc_ver()[1],
    )
    if platform_tag:
        tag = re.fullmatch(r"manylinux_2_([0-9]{2})_(x86_64|aarch64)", platform_tag)
        if not tag or int(tag[1]) < _OLDEST_GLIBC_MINOR:
            raise UsageError(
                f"--platform {platform_tag} is not one that a bundle can be made for. Write manylinux_2_N_x86_64 or "
                f"manylinux_2_N_aarch64, where 2.N is that machine's glibc, from 2.{_OLDEST_GLIBC_MINOR} on."
            )
        here = replace(here, glibc=f"2.{tag[1]}", machine=tag[2])
    versions = _read_installed(installed) if installed else {}
    return replace(here, versions=versions, digest=digest(versions))


def minor_version(target: Interpreter) -> str:
    """Its Python's version without the patch, such as 3.12."""
    return ".".join(target.version.split(".")[:2])


def platform_tags(target: Interpreter) -> list[str]:
    """The platforms of the wheels that it can install, the best first. pip takes each one literally."""
    if not target.glibc:
        raise UsageError("A bundle is for Linux with glibc. Name one, as in --platform manylinux_2_28_x86_64.")
    tags = []
    for minor in range(int(target.glibc.split(".")[1]), min(_NAMED_TAGS) - 1, -1):
        tags.append(f"manylinux_2_{minor}_{target.machine}")
        if minor in _NAMED_TAGS:
            tags.append(f"{_NAMED_TAGS[minor]}_{target.machine}")
    return [*tags, f"linux_{target.machine}"]


def _read_installed(path: Path) -> dict[str, str]:
    cure = f"Save the output of `{_LIST_COMMAND}` on that machine, as UTF-8."
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"--installed {path} cannot be read ({error}). {cure}") from None
    if len(text) > _MOST_BYTES:
        raise UsageError(f"--installed {path} is over the limit of 1 MiB. {cure}")
    versions = {}
    for number, line in enumerate(text.splitlines(), start=1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        pin = re.fullmatch(r"([A-Za-z0-9][\w.-]*)\s*===?\s*(\S+)", entry, re.ASCII)
        if not pin:
            raise UsageError(f"--installed {path}, line {number}, is not NAME==VERSION. {cure}")
        try:
            versions[str(canonicalize_name(pin[1]))] = str(Version(pin[2]))
        except InvalidVersion:  # as some of a distribution's packages have. The bundle brings its own, if it needs one
            continue
    if not versions:
        raise UsageError(f"--installed {path} lists no package. {cure}")
    return versions
