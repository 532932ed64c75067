"""Decides which requirements are relaxed when a stack's packages conflict. docs/stacks.md gives the order."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.stacks.installer import Installer, InstallerError, Resolution

Pins = Mapping[str, str]  # by package, what follows its name in a requirement; empty for any version


@dataclass(frozen=True)
class Solver:
    """Resolves one stack, relaxing its requirements step by step until uv finds a solution."""

    installer: Installer
    requirements: Path | None
    listed: frozenset[str]  # the packages that the requirements file names
    keep: Pins  # versions to stay with wherever the rest allows

    def solve(self, named: Pins, defaults: Pins) -> tuple[Resolution, bool]:
        """Resolve the user's `named` pins with the default stack. Raises InstallerError if nothing works.

        Returns the resolution, and whether the named pins had to override what other packages require of them.
        """
        user_pins = {**self._listed_versions(named), **named}
        # Not the default torch: preferring exactly 2.13.0 would pass over a build of it such as 2.13.0+cpu.
        preferred = {name: pin for name, pin in defaults.items() if name != "torch"} | dict(self.keep)
        with contextlib.suppress(InstallerError):
            return self._resolve({**user_pins, **defaults}, preferred), False
        try:
            return self._resolve({**user_pins, **defaults}, preferred, overrides=named), True
        except InstallerError as conflict:
            try:
                return self._relax_defaults(user_pins, named, defaults, preferred), True
            except InstallerError:
                raise conflict from None

    def _listed_versions(self, named: Pins) -> Pins:
        """The versions that the requirements file gets by itself, so that no default can hold one back."""
        if not self.listed:
            return {}
        preferred = {name: pin for name, pin in self.keep.items() if name in self.listed}
        try:
            resolution = self._resolve(named, preferred)
        except InstallerError:
            resolution = self._resolve(named, preferred, overrides=named)
        return {name: f"=={version}" for name, version in resolution.versions().items() if name in self.listed}

    def _relax_defaults(self, user_pins: Pins, named: Pins, defaults: Pins, preferred: Pins) -> Resolution:
        """Frees every default, and then puts back each one that fits, beginning with torch."""
        if defaults.get("torch"):  # one that cannot be had at all is a mistake, and no reason to take another
            self.installer.resolve([f"torch{defaults['torch']}"], "--no-deps")
        wanted = {**user_pins, **dict.fromkeys(defaults, "")}
        resolution = None
        for name in sorted(defaults, key=lambda name: name != "torch"):
            if defaults[name]:
                with contextlib.suppress(InstallerError):
                    resolution = self._resolve(wanted | {name: defaults[name]}, preferred, overrides=named)
                    wanted[name] = defaults[name]
        return resolution or self._resolve(wanted, preferred, overrides=named)

    def _resolve(self, wanted: Pins, preferred: Pins, overrides: Pins | None = None) -> Resolution:
        files = [str(self.requirements)] if self.requirements else []
        keep = _lines({name: pin for name, pin in preferred.items() if pin.startswith("==")})
        return self.installer.resolve(_lines(wanted), *files, overrides=_lines(overrides or {}), keep=keep)


def _lines(pins: Pins) -> Sequence[str]:
    return [f"{name}{pin}" for name, pin in pins.items()]
