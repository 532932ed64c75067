"""The one command that runs a single cell again, on the same versions."""

from __future__ import annotations

import shlex

from runner.store.manifest import Manifest, Stack


def command(manifest: Manifest, candidate: Stack, cell_id: str) -> str | None:
    """None for a run that did not store its command line."""
    if not manifest.arguments:
        return None
    sides = {"baseline": manifest.baseline} | ({} if candidate is manifest.baseline else {"candidate": candidate})
    fixed = {f"{role}.{key}": as_resolved(stack, key) for role, stack in sides.items() for key in stack.named}
    fixed["cells"] = cell_id
    kept = [word for word in manifest.arguments if word.lstrip("+").partition("=")[0] not in fixed]
    return shlex.join(["python", "-m", "runner", *kept, *(f"{key}={value}" for key, value in fixed.items())])


def as_resolved(stack: Stack, key: str) -> str:
    """`latest`, a branch and a tag have all moved on by the time that the command is run."""
    if key == "image" and stack.lock.image and not stack.lock.image.startswith("/"):
        return stack.lock.image
    locked = stack.lock.install.get(key, "")
    if locked.startswith(" @ git+"):
        return locked.removeprefix(" @ ")
    return stack.versions.get(key, "latest") if stack.named[key] == "latest" else stack.named[key]
