"""Where a pod finds what was copied to the cluster for it."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from runner.config.record import digest

ROOT = PurePosixPath("/qualify")
RUN = ROOT / "run"
STACKS = ROOT / "stacks"
MODELS = ROOT / "models"
_BLOB = re.compile(r"/blobs/([0-9a-f]{2}/)?[0-9a-f]{40,}$")


def model(folder: Path) -> PurePosixPath:
    """Return where a pod finds a local model. The same files give the same path."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    sizes = [(path.name, path.stat().st_size) for path in files]
    return MODELS / digest([sizes, [_file_version(path) for path in files]])


def _file_version(path: Path) -> str | int:
    target = path.resolve()
    # The Hugging Face cache links each file to a blob that is named for its content.
    if _BLOB.search(target.as_posix()):
        return target.name
    return path.stat().st_mtime_ns


def is_under_models(path: str) -> bool:
    """Tell whether a path in a pod lies inside the folder of models."""
    return PurePosixPath(path).is_relative_to(MODELS) and ".." not in PurePosixPath(path).parts
