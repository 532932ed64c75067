"""Checks from inside a rank that Python will import what the lock pinned."""

from __future__ import annotations

from importlib import metadata, util
from pathlib import Path

from ..errors import UnusableError


def check(versions: dict[str, str]) -> None:
    """Raises `UnusableError` if a package is missing, has another version, or is hidden by another copy."""
    for name, pinned in versions.items():
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise UnusableError(f"{name} {pinned} is pinned, but the worker cannot find it.") from None
        if distribution.version != pinned:
            raise UnusableError(
                f"{name} {pinned} is pinned, but the worker finds {distribution.version} in "
                f"{distribution.locate_file('')}. Take that copy off the stack's PYTHONPATH."
            )
        if shadow := _shadow(name.replace("-", "_"), distribution):
            raise UnusableError(
                f"{name} {pinned} is pinned, but `import` finds another copy first, at {shadow}. Take it off the "
                "stack's PYTHONPATH, or pin that checkout instead."
            )


def _shadow(module: str, distribution: metadata.Distribution) -> str | None:
    installed = Path(str(distribution.locate_file(f"{module}/__init__.py")))
    if not installed.exists():  # an editable install, or a module of another name
        return None
    spec = util.find_spec(module)
    if spec and spec.origin and not installed.samefile(spec.origin):
        return spec.origin
    return None
