"""Where a pod finds what was copied to the cluster for it."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from runner.config.record import digest

ROOT = PurePosixPath("/qualify")
RUN = ROOT / "run"
STACKS = ROOT / "stacks"
MODELS = ROOT / "models"


def model(folder: Path) -> PurePosixPath:
    """The same for the same files. The hub's cache links each to a blob that is named for its content."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    versions = [
        path.resolve().name if path.resolve().parent.name == "blobs" else path.stat().st_mtime_ns for path in files
    ]
    return MODELS / digest([[(path.name, path.stat().st_size) for path in files], versions])


def is_a_models(path: str) -> bool:
    return PurePosixPath(path).is_relative_to(MODELS) and ".." not in PurePosixPath(path).parts
