"""Why a stack does not resolve, in the terms of the pins that the user typed."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import replace

from runner.formatting import listing
from runner.stacks.installer import Installer, InstallerError
from runner.stacks.pins import Pin
from runner.stacks.specs import StackSpec


def explain(
    spec: StackSpec, pins: list[Pin], installer: Installer, error: InstallerError, packages: Collection[str]
) -> str:
    """Word the error for a stack that does not resolve: the first pin that fails alone, or else the conflict."""
    for pin in pins:
        if pin.kind == "version" and (problem := _problem_by_itself(pin, installer, packages)):
            return problem
    named = [str(pin) for pin in spec.pins.values()]
    if spec.requirements:
        named.append(str(spec.requirements))
    return f"{listing(named) or 'The default stack'} cannot be installed together. Change or drop one:\n{error}"


def _problem_by_itself(pin: Pin, installer: Installer, packages: Collection[str]) -> str | None:
    try:
        installer.resolve([f"{pin.package}=={pin.value}"], "--no-deps")
    except InstallerError as error:
        reason = str(error)
    else:
        return None
    unconstrained = replace(installer, pip=replace(installer.pip, constraints=[]))
    if _resolved_version(unconstrained, f"{pin.package}=={pin.value}"):
        files = listing(option.partition("=")[2] for option in installer.pip.constraints)
        return f"{pin} is ruled out by pip's constraints in {files}. Pin another version, or lift them:\n{reason}"
    if "Python ABI tag" in reason or "Python version" in reason:
        advice = "Pin another version, or name another interpreter with baseline.python="
        return f"{pin} has no build for this Python. {advice}:\n{reason}"
    if "no version of" not in reason and "not found in the" not in reason:
        return f"{pin} cannot be installed here:\n{reason}"
    below = _resolved_version(installer, f"{pin.package}<{pin.value}")
    above = _resolved_version(installer, f"{pin.package}>{pin.value}", "--resolution=lowest")
    if nearest := [version for version in (below, above) if version]:
        return f"{pin} does not exist on the package index. The nearest: {listing(nearest, 'or')}."
    similar = difflib.get_close_matches(pin.package, [*packages, "image", "python", "requirements", "torch_index"], n=1)
    advice = f"Did you mean {pin.key.partition('.')[0]}.{similar[0]}?" if similar else "Check its name and pip's index."
    return f"{pin}: the package index has no package named {pin.package}. {advice}"


def _resolved_version(installer: Installer, requirement: str, *options: str) -> str | None:
    try:
        return installer.resolve([requirement], "--no-deps", *options).lines[0].partition("==")[2]
    except InstallerError:
        return None
