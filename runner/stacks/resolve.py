"""Turns a stack's pins into a full lock."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from runner.config.secrets import without_credentials
from runner.errors import UsageError
from runner.protocol.redaction import TOKEN_IN_QUERY
from runner.stacks import diagnosis, local_sources, pins, placeholder_wheels
from runner.stacks.installer import Installer, InstallerError, as_url
from runner.stacks.pins import Pin
from runner.stacks.pip_settings import PipSettings
from runner.stacks.solver import Solver
from runner.stacks.specs import Spec
from runner.store.manifest import Lock


@dataclass(frozen=True)
class Resolved:
    spec: Spec
    lock: Lock
    fixed: dict[str, str]  # the named pins and the defaults in use, with `latest` and branches settled
    warnings: list[str]
    forced: bool  # a named pin had to override a demand
    listed: frozenset[str]  # the canonical names of the packages that its requirements file lists


def installer_for(spec: Spec, pip: PipSettings) -> tuple[Installer, dict[str, str]]:
    """uv, set to look wherever this stack's packages are; and the packages that its requirements file names."""
    own = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
    python = spec.base.path if spec.base and not spec.image else own
    installer = Installer(pip, python).with_environment(pins.git_credentials(list(spec.pins.values())))
    if spec.image and spec.base:
        installer = installer.aimed_at(spec.base)
    listed: dict[str, str] = {}
    if spec.requirements:
        emitted = ("--no-deps", "--emit-index-url", "--emit-find-links")
        try:
            lines = installer.resolve([], str(spec.requirements), *emitted).lines
            listed = _parse(lines, installer)
        except InstallerError as error:
            raise UsageError(f"{spec.role}.requirements={spec.requirements} cannot be used:\n{error}") from None
        installer = installer.looking_in(*(line.replace(" ", "=", 1) for line in lines if line.startswith("--")))
    return installer.looking_in(*_torch_index(spec, "--extra-index-url")), listed


def resolve(spec: Spec, defaults: Mapping[str, str], pip: PipSettings, baseline: Resolved | None) -> Resolved:
    installer, listed = installer_for(spec, pip)
    has = spec.base.versions if spec.base else {}
    inherited = {name for name, pin in spec.pins.items() if baseline and baseline.spec.pins.get(name) == pin}
    superseded = inherited & set(listed) if baseline and spec.requirements != baseline.spec.requirements else set()
    asked = {name: pin for name, pin in spec.pins.items() if name not in superseded}
    same_base = baseline is not None and baseline.spec.base == spec.base
    supplied = {*asked, *listed, *has}
    assumed = {
        name: pins.parse(name, value, "stack") for name, value in defaults.items() if value and name not in supplied
    }

    def settle(pin: Pin) -> str:
        carried = pin.package in inherited or (pin.package in assumed and same_base)
        if baseline and carried and pin.package in baseline.fixed:
            return baseline.fixed[pin.package]
        return _settle(pin, installer)

    named = {name: settle(pin) for name, pin in asked.items()}
    held = {name: settle(pin) for name, pin in assumed.items()}
    held |= {name: "" for name, value in defaults.items() if not value and name not in supplied}
    if "torch" in has and "torch" not in named:
        named["torch"] = f"=={has['torch']}"

    keep = dict(baseline.lock.install) if baseline and same_base else {}
    # A default that moved in the baseline stays where it went.
    standing = dict(held)
    for name in assumed:
        if baseline and name in baseline.fixed and _moved(held[name], keep.get(name)):
            standing[name] = _public(keep[name])
    if baseline and spec.torch_index != baseline.spec.torch_index:
        keep.pop("torch", None)
    keep = {name: f"=={version}" for name, version in has.items()} | keep
    with tempfile.TemporaryDirectory() as folder:
        placeholder_wheels.write(
            has, Path(folder)
        )  # so that what the interpreter has can stay, such as a vendor's torch
        solver = Solver(installer.looking_in(_links_in(Path(folder))), spec.requirements, frozenset(listed), keep)
        try:
            if spec.torch_index and ("torch" in asked or "torch" not in has):
                named["torch"] = _torch_build(
                    spec, installer, named.get("torch") or _torch_pin(solver, named, standing)
                )
                standing.pop("torch", None)
            resolution, forced = solver.solve(named, standing)
            install = _parse(resolution.lines, installer)
        except InstallerError as error:
            wanted = [*asked.values(), *assumed.values()]
            raise UsageError(diagnosis.explain(spec, wanted, installer, error, {*defaults, *keep})) from None

    install = {name: pin for name, pin in install.items() if pin != f"=={has.get(name)}"}
    moved = [
        f"{name}{pin} of the default stack cannot be installed beside the named pins, so it is {name}{install[name]}."
        for name, pin in held.items()
        if _moved(pin, install.get(name))
    ]
    lock = Lock(
        python=spec.base.path if spec.base else installer.python,
        python_version=spec.base.version if spec.base else sys.version.split()[0],
        install=install,
        base=spec.base.digest if has and spec.base else None,
        image=spec.image,
        inherited={name: version for name, version in has.items() if name not in install},
    )
    return Resolved(spec, lock, named | held, [*resolution.warnings, *moved], forced, frozenset(listed))


def _moved(default: str, installed: str | None) -> bool:
    return bool(default and installed and _public(installed) != _public(default))


def _settle(pin: Pin, installer: Installer) -> str:
    """What follows the package's name in a requirement, with nothing left that can move."""
    if pin.kind == "version":
        return f"=={pin.value}"
    try:
        if pin.kind == "local":
            found = _local(Path(pin.value), installer)
        else:
            line = pin.package if pin.kind == "latest" else f"{pin.package} @ {without_credentials(pin.value)}"
            fresh = f"--refresh-package={pin.package}"
            found = _parse(installer.resolve([line], "--no-deps", fresh).lines, installer)
    except InstallerError as error:
        raise UsageError(
            f"{pin} cannot be fetched or built. Check the name, the address and the ref:\n{error}"
        ) from None
    if pin.package not in found:
        other = next(iter(found))
        raise UsageError(f"{pin} holds the package {other}. Write {pin.key.partition('.')[0]}.{other}= instead.")
    return found[pin.package]


def _torch_index(spec: Spec, flag: str) -> list[str]:
    if spec.torch_index is None:
        return []
    folder = Path(spec.torch_index).expanduser()
    if folder.is_dir() and any(folder.glob("*.whl")):
        return ["--no-index"] * (flag == "--index-url") + [_links_in(folder)]
    return [f"{flag}={spec.torch_index}"]


def _links_in(folder: Path) -> str:
    return f"--find-links={as_url(folder)}"


def _torch_pin(solver: Solver, named: dict[str, str], defaults: dict[str, str]) -> str:
    """The torch that the stack needs, whichever index its build comes from."""
    resolution, _ = solver.solve(named, defaults)
    version = resolution.versions().get("torch")
    return f"=={version}" if version else ""


def _torch_build(spec: Spec, installer: Installer, pin: str) -> str:
    """Asks that index alone, since across indexes the best match of a version is an arbitrary one of its builds."""
    alone = replace(installer, pip=replace(installer.pip, indexes=_torch_index(spec, "--index-url")))
    try:
        return _parse(alone.resolve([f"torch{_public(pin)}"], "--no-deps").lines, installer)["torch"]
    except InstallerError as error:
        where = f"{spec.role}.torch_index={without_credentials(str(spec.torch_index))}"
        raise UsageError(f"{where} does not offer torch{pin}. Check the address, or pin another:\n{error}") from None


def _parse(lines: list[str], installer: Installer) -> dict[str, str]:
    found: dict[str, str] = {}
    for line in (line.strip() for line in lines if not line.startswith(("--", "#"))):
        requirement = re.fullmatch(r"([A-Za-z0-9][\w.-]*)(==\S+| @ .+)", line)
        source = requirement[2].removeprefix(" @ ") if requirement else line.removeprefix("-e ")
        if TOKEN_IN_QUERY.search(source):
            raise InstallerError(
                f"{without_credentials(source)} has a token, which no lock may hold. Download it first."
            )
        if requirement and (not source.startswith("file:") or _is_cached(source)):
            found[canonicalize_name(requirement[1])] = without_credentials(requirement[2])
        else:  # a path in a requirements file
            found |= _local(Path(unquote(source.removeprefix("file://"))).absolute(), installer)
    return found


def _is_cached(url: str) -> bool:
    return local_sources.is_cached(Path(unquote(url.removeprefix("file://"))))


def _local(path: Path, installer: Installer) -> dict[str, str]:
    wheel = local_sources.wheel(path, installer)
    return {canonicalize_name(wheel.name.partition("-")[0]): f" @ {wheel.as_uri()}"}


def _public(pin: str) -> str:
    return pin.partition("+")[0] if pin.startswith("==") else pin
