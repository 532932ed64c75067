"""How to install the recommended stack: as one command, and as a requirements file."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from runner.config.secrets import without_credentials
from runner.store.manifest import Manifest


def command(manifest: Manifest, places: Sequence[str]) -> str:
    """Names each package that must change, since pip might choose other versions than were run. Empty if none must.

    Over an interpreter or an image, that is all that the stack adds to it.
    """
    stack = manifest.candidates[0]
    changed = stack.lock.install if stack.lock.inherited else manifest.baseline.differences(stack)
    in_order = dict.fromkeys(name for name in (*stack.named, *changed) if name in changed)
    install = _install(manifest)
    requirements = [f"{name}{install[name]}" for name in in_order if name in install]
    return shlex.join(["pip", "install", *requirements, *map(without_credentials, places)]) if requirements else ""


def requirements_file(manifest: Manifest, places: Sequence[str], pins: Mapping[str, str], needs: str) -> str:
    """All that the stack installs, and those `pins` that the baseline already met. `needs` is a sentence, or empty."""
    lock = manifest.candidates[0].lock
    comments = [f"Qualified together, on Python {lock.python_version}.", needs]
    if lock.inherited:
        comments.append(f"Install them over {lock.image or lock.python}, whose other packages stay as they are.")
    install = {package: f"=={version}" for package, version in pins.items()} | _install(manifest)
    lines = [f"# {' '.join(comment.split())}" for comment in comments if comment]
    lines += [without_credentials(place) for place in places]
    lines += [f"{name}{install[name]}" for name in sorted(install)]
    return "\n".join([*lines, ""])


def _install(manifest: Manifest) -> dict[str, str]:
    """The lock, with the user's own wheel or checkout in place of the cache's copy, which may be pruned."""
    stack = manifest.candidates[0]
    named = manifest.baseline.named | stack.named
    install = dict(stack.lock.install)
    for name in install.keys() & named.keys():
        if install[name].startswith(" @ file:"):
            install[name] = f" @ {Path(named[name].removeprefix('file://')).expanduser().absolute().as_uri()}"
    return install
