"""Names the newest of several candidates that qualifies."""

from __future__ import annotations

from packaging.version import InvalidVersion, Version

from runner.judge.verdict import Verdict
from runner.store.manifest import Manifest


def newest_qualified(manifest: Manifest, verdict: Verdict) -> str | None:
    """Its label. Packages count in the order in which they were named. None if no package's version varies."""
    candidates = manifest.candidates
    varied = [name for name in candidates[0].named if len({stack.versions.get(name) for stack in candidates}) > 1]
    qualified = [stack for stack in candidates if verdict.qualifies(stack.label)]
    if not varied or not qualified:
        return None
    try:
        return max(qualified, key=lambda stack: [Version(stack.versions.get(name, "0")) for name in varied]).label
    except InvalidVersion:
        return None
