"""Finds each pretrained model's files before anything is launched, since compute nodes are often offline."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from runner.config.record import digest
from runner.errors import UsageError
from runner.plan import hub
from runner.plan.axes import SHRUNK
from runner.plan.cells import Plan

_SETTINGS = ["*.json", "*.txt", "*.model", "*.tiktoken"]
_CODE = "*.py"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


def sources(plan: Plan, say: Callable[[str], None]) -> dict[str, str]:
    """By model, the folder of its files, downloaded if need be. Raises `UsageError` for one that cannot be used."""
    folders = {}
    for name in dict.fromkeys(cell.model for cell in plan.runnable()):
        model = plan.models[name]
        if not model.source:
            continue
        if model.shrink:  # it needs only its own code
            folders[name] = str(model.folder or hub.download(model.source, ["config.json", _CODE]))
            continue
        folder = model.folder or _download(model.source, plan.trust_remote_code, say)
        if not _has_weights(folder):
            raise UsageError(
                f"The model {model.source} has no {' or '.join(_WEIGHTS)}. Name a whole checkpoint, or shrink its "
                f"config with matrix.model={SHRUNK}{name}."
            )
        folders[name] = str(folder)
    return folders


def stamp(folder: Path) -> str:
    """A digest that changes when a file of the folder does, without reading gigabytes."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def _download(name: str, with_code: bool, say: Callable[[str], None]) -> Path:
    say(f"Fetching {name}")
    others = [*_SETTINGS, _CODE] if with_code else _SETTINGS
    for weights in _WEIGHTS:
        folder = hub.download(name, [*others, weights])
        if _has_weights(folder):
            break
    return folder


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
