"""Reads which packages may move, and how far, from the `candidate.` keys of an `upgrade`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from runner.config.secrets import mask_override
from runner.errors import UsageError
from runner.plan.sides import WHOLE_STACK_KEYS, Side

_ALWAYS_FREE = ("deepspeed", "transformers", "accelerate")
_VERSION = re.compile(r"v?\d+(\.\d+)*([.+-]?[a-z]+[\w.]*)?(\.\*)?")
_OPERATORS = ("<", ">", "=", "~=", "!=")


@dataclass(frozen=True)
class Ranges:
    """What an upgrade may change."""

    allowed: dict[str, list[SpecifierSet]]  # by package, the most important first. A release must be in any one
    fixed: dict[str, str]  # the other keys, which every set gets as they are
    named: frozenset[str] = frozenset()  # the packages that the user named

    def allows(self, package: str, release: str) -> bool:
        """Whether the package may move to that release."""
        return any(specifiers.contains(release, prereleases=True) for specifiers in self.allowed[package])

    def fixed_as_shown(self) -> dict[str, str]:
        """`fixed`, without secrets."""
        return {key: mask_override(f"candidate.{key}", value) for key, value in self.fixed.items()}

    def names_a_pre_release(self, package: str) -> bool:
        """Such a range takes pre-releases, as it does for pip."""
        return any(specifiers.prereleases for specifiers in self.allowed[package])


def read(candidates: Sequence[Side]) -> Ranges:
    """A value with commas has been split into several candidates, and is joined again here."""
    allowed = {package: [SpecifierSet()] for package in _ALWAYS_FREE}
    fixed = {}
    for key in candidates[0].named if candidates else ():
        values = list(dict.fromkeys(side.named[key].strip() for side in candidates))
        if key in WHOLE_STACK_KEYS:
            raise UsageError(
                f"upgrade moves on from what you have, so it takes no candidate.{key}. Use baseline.{key}=."
            )
        if key in candidates[0].pins and (specifiers := _specifiers(key, values)):
            allowed[key] = specifiers
        elif values[1:]:
            raise UsageError(
                f"candidate.{key} has {len(values)} values. Give upgrade one value, a list of versions, or one range."
            )
        else:
            fixed[key] = values[0]
            allowed.pop(key, None)
    return Ranges(allowed, fixed, frozenset(candidates[0].pins if candidates else ()))


def _specifiers(package: str, values: list[str]) -> list[SpecifierSet]:
    """Empty for a pin that is no version, such as a git URL."""
    try:
        if [value.lower() for value in values] == ["latest"]:
            return [SpecifierSet()]
        if all(_VERSION.fullmatch(value.lstrip("=")) for value in values):
            releases = [value.lstrip("=").partition("+")[0] for value in values]  # its build is the index's choice
            return [SpecifierSet(f"=={release}") for release in releases]
        if any(value.startswith(_OPERATORS) for value in values):
            return [SpecifierSet(",".join(values))]
    except InvalidSpecifier:
        raise UsageError(
            f"candidate.{package}={','.join(values)} is not a range. Write one as pip does, such as '>=0.18,<0.20'."
        ) from None
    return []
