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
from runner.stacks import diagnosis, local_sources, pins
from runner.stacks.installer import Installer, InstallerError, as_url
from runner.stacks.pins import Pin
from runner.stacks.pip_settings import PipSettings
from runner.stacks.solver import Solver
from runner.stacks.specs import StackSpec
from runner.store.manifest import Lock


@dataclass(frozen=True)
class Resolved:
    """A stack's spec with the lock that it resolved to."""

    spec: StackSpec
    lock: Lock
    fixed: dict[str, str]  # the named pins and the defaults in use, with `latest` and branches frozen
    warnings: list[str]
    forced: bool  # a named pin had to override a demand
    listed: frozenset[str]  # the canonical names of the packages that its requirements file lists


def own_python() -> str:
    """The interpreter that the runner's own environment was made from."""
    return str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())


def installer_for(spec: StackSpec, pip: PipSettings) -> tuple[Installer, dict[str, str]]:
    """Set up uv with every index that a stack uses. Also returns the packages that its requirements file lists."""
    is_elsewhere = spec.base is not None and (spec.image is not None or not spec.base.path)
    python = spec.base.path if spec.base and not is_elsewhere else own_python()
    installer = Installer(pip, python).with_environment(pins.git_credentials(list(spec.pins.values())))
    if is_elsewhere and spec.base:
        installer = installer.for_interpreter(spec.base)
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


@dataclass(frozen=True)
class _Wanted:
    """What a stack asks for. A frozen pin is the text after the package's name in a requirement."""

    user_pins: dict[str, Pin]
    default_pins: dict[str, Pin]  # of the default stack, for packages that nothing else supplies
    frozen_user: dict[str, str]
    frozen_defaults: dict[str, str]  # empty for any version


def resolve(spec: StackSpec, defaults: Mapping[str, str], pip: PipSettings, baseline: Resolved | None) -> Resolved:
    """Resolve a stack to a lock. A candidate stays as close to `baseline` as its own pins allow.

    `defaults` is the default stack. Raises UsageError, naming the pin at fault, if the stack does not resolve.
    """
    installer, listed = installer_for(spec, pip)
    preinstalled = _preinstalled(spec)
    wanted = _collect_pins(spec, defaults, set(listed), installer, baseline)
    baseline_install = baseline.lock.install if baseline and baseline.spec.base == spec.base else {}
    keep = _versions_to_keep(spec, baseline, baseline_install)

    user_pins = dict(wanted.frozen_user)
    default_pins = dict(wanted.frozen_defaults)
    for name in wanted.default_pins:  # a default that had to move in the baseline stays where it went
        if baseline and name in baseline.fixed and _moved(default_pins[name], baseline_install.get(name)):
            default_pins[name] = _without_local_version(baseline_install[name])

    with tempfile.TemporaryDirectory() as folder:
        solver = Solver(
            installer.assuming_installed(preinstalled, Path(folder)), spec.requirements, frozenset(listed), keep
        )
        try:
            if spec.torch_index and ("torch" in wanted.user_pins or "torch" not in preinstalled):
                torch_pin = user_pins.get("torch") or _torch_pin(solver, user_pins, default_pins)
                user_pins["torch"] = _torch_build(spec, installer, torch_pin)
                default_pins.pop("torch", None)
            resolution, forced = solver.solve(user_pins, default_pins)
            resolved_pins = _parse(resolution.lines, installer)
        except InstallerError as error:
            suspects = [*wanted.user_pins.values(), *wanted.default_pins.values()]
            raise UsageError(diagnosis.explain(spec, suspects, installer, error, {*defaults, *keep})) from None

    lock = _lock(spec, installer, resolved_pins)
    warnings = [*resolution.warnings, *_moved_default_warnings(wanted.frozen_defaults, lock.install)]
    return Resolved(spec, lock, user_pins | wanted.frozen_defaults, warnings, forced, frozenset(listed))


def _preinstalled(spec: StackSpec) -> dict[str, str]:
    return spec.base.versions if spec.base else {}


def _collect_pins(
    spec: StackSpec, defaults: Mapping[str, str], listed: set[str], installer: Installer, baseline: Resolved | None
) -> _Wanted:
    """Decide which pins apply, and freeze each. One that is shared with the baseline keeps the baseline's value."""
    preinstalled = _preinstalled(spec)
    inherited = {name for name, pin in spec.pins.items() if baseline and baseline.spec.pins.get(name) == pin}
    superseded: set[str] = set()
    if baseline and spec.requirements != baseline.spec.requirements:  # the candidate's own file wins
        superseded = inherited & listed
    user_pins = {name: pin for name, pin in spec.pins.items() if name not in superseded}

    supplied = {*user_pins, *listed, *preinstalled}
    needed_defaults = {name: value for name, value in defaults.items() if name not in supplied}
    default_pins = {name: pins.parse(name, value, "stack") for name, value in needed_defaults.items() if value}

    def freeze(pin: Pin) -> str:
        if baseline and pin.package in baseline.fixed:
            shares_default = pin.package in default_pins and baseline.spec.base == spec.base
            if pin.package in inherited or shares_default:
                return baseline.fixed[pin.package]
        return _freeze(pin, installer)

    frozen_user = {name: freeze(pin) for name, pin in user_pins.items()}
    frozen_defaults = {name: freeze(pin) for name, pin in default_pins.items()}
    frozen_defaults |= {name: "" for name, value in needed_defaults.items() if not value}
    if "torch" in preinstalled and "torch" not in frozen_user:
        frozen_user["torch"] = f"=={preinstalled['torch']}"
    return _Wanted(user_pins, default_pins, frozen_user, frozen_defaults)


def _versions_to_keep(
    spec: StackSpec, baseline: Resolved | None, baseline_install: Mapping[str, str]
) -> dict[str, str]:
    """Return the versions to prefer: the baseline's, and otherwise those that the interpreter has."""
    from_baseline = dict(baseline_install)
    if baseline and spec.torch_index != baseline.spec.torch_index:
        from_baseline.pop("torch", None)
    return {name: f"=={version}" for name, version in _preinstalled(spec).items()} | from_baseline


def _lock(spec: StackSpec, installer: Installer, resolved_pins: dict[str, str]) -> Lock:
    preinstalled = _preinstalled(spec)
    install = {name: pin for name, pin in resolved_pins.items() if pin != f"=={preinstalled.get(name)}"}
    return Lock(
        python=spec.base.path if spec.base else installer.python,
        python_version=spec.base.version if spec.base else sys.version.split()[0],
        install=install,
        base=spec.base.digest if preinstalled and spec.base else None,
        image=spec.image,
        inherited={name: version for name, version in preinstalled.items() if name not in install},
    )


def _moved_default_warnings(defaults: Mapping[str, str], install: Mapping[str, str]) -> list[str]:
    return [
        f"{name}{pin} of the default stack cannot be installed beside the named pins, so it is {name}{install[name]}."
        for name, pin in defaults.items()
        if _moved(pin, install.get(name))
    ]


def _moved(default: str, installed: str | None) -> bool:
    return bool(default and installed and _without_local_version(installed) != _without_local_version(default))


def _freeze(pin: Pin, installer: Installer) -> str:
    """Turn a pin into what follows the package's name in a requirement, with nothing left that can move."""
    if pin.kind == "version":
        return f"=={pin.value}"
    try:
        if pin.kind == "local":
            packages = _local(Path(pin.value), installer)
        else:
            line = pin.package if pin.kind == "latest" else f"{pin.package} @ {without_credentials(pin.value)}"
            fresh = f"--refresh-package={pin.package}"
            packages = _parse(installer.resolve([line], "--no-deps", fresh).lines, installer)
    except InstallerError as error:
        raise UsageError(
            f"{pin} cannot be fetched or built. Check the name, the address and the ref:\n{error}"
        ) from None
    if pin.package not in packages:
        other = next(iter(packages))
        raise UsageError(f"{pin} holds the package {other}. Write {pin.key.partition('.')[0]}.{other}= instead.")
    return packages[pin.package]


def _torch_index(spec: StackSpec, flag: str) -> list[str]:
    if spec.torch_index is None:
        return []
    folder = Path(spec.torch_index).expanduser()
    if folder.is_dir() and any(folder.glob("*.whl")):
        return ["--no-index", _links_in(folder)] if flag == "--index-url" else [_links_in(folder)]
    return [f"{flag}={spec.torch_index}"]


def _links_in(folder: Path) -> str:
    return f"--find-links={as_url(folder)}"


def _torch_pin(solver: Solver, named: dict[str, str], defaults: dict[str, str]) -> str:
    """The torch that the stack needs, whichever index its build comes from."""
    resolution, _ = solver.solve(named, defaults)
    version = resolution.versions().get("torch")
    return f"=={version}" if version else ""


def _torch_build(spec: StackSpec, installer: Installer, pin: str) -> str:
    """Asks that index alone, since across indexes the best match of a version is an arbitrary one of its builds."""
    alone = replace(installer, pip=replace(installer.pip, indexes=_torch_index(spec, "--index-url")))
    try:
        return _parse(alone.resolve([f"torch{_without_local_version(pin)}"], "--no-deps").lines, installer)["torch"]
    except InstallerError as error:
        where = f"{spec.role}.torch_index={without_credentials(str(spec.torch_index))}"
        raise UsageError(f"{where} does not offer torch{pin}. Check the address, or pin another:\n{error}") from None


def _parse(lines: list[str], installer: Installer) -> dict[str, str]:
    packages: dict[str, str] = {}
    for line in (line.strip() for line in lines if not line.startswith(("--", "#"))):
        requirement = re.fullmatch(r"([A-Za-z0-9][\w.-]*)(==\S+| @ .+)", line)
        source = requirement[2].removeprefix(" @ ") if requirement else line.removeprefix("-e ")
        if TOKEN_IN_QUERY.search(source):
            raise InstallerError(
                f"{without_credentials(source)} has a token, which no lock may hold. Download it first."
            )
        if requirement and (not source.startswith("file:") or _is_cached(source)):
            packages[canonicalize_name(requirement[1])] = without_credentials(requirement[2])
        else:  # a path in a requirements file
            packages |= _local(Path(unquote(source.removeprefix("file://"))).absolute(), installer)
    return packages


def _is_cached(url: str) -> bool:
    return local_sources.is_cached(Path(unquote(url.removeprefix("file://"))))


def _local(path: Path, installer: Installer) -> dict[str, str]:
    wheel = local_sources.wheel(path, installer)
    return {canonicalize_name(wheel.name.partition("-")[0]): f" @ {wheel.as_uri()}"}


def _without_local_version(pin: str) -> str:
    return pin.partition("+")[0] if pin.startswith("==") else pin
