"""Finds each pretrained model's files before anything is launched, since compute nodes are often offline."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

from runner.config.record import digest
from runner.errors import UsageError
from runner.plan.cells import Plan
from runner.scheduler import workloads

_SETTINGS = ["*.json", "*.txt", "*.model", "*.tiktoken"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


def sources(plan: Plan, say: Callable[[str], None]) -> dict[str, str]:
    """By model, the folder of its files, downloaded if need be. Raises `UsageError` for one that cannot be used."""
    folders = {}
    for name in dict.fromkeys(cell.model for cell in plan.runnable()):
        model = plan.models[name]
        if model.source:
            folder = model.folder or _download(model.source, say)
            if not _has_weights(folder):
                raise UsageError(f"The model {model.source} has no {' or '.join(_WEIGHTS)}. Name a whole checkpoint.")
            workloads.of(plan).check_model(name, folder)
            folders[name] = str(folder)
    return folders


def stamp(folder: Path) -> str:
    """A digest that changes when a file of the folder does, without reading gigabytes."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def _download(name: str, say: Callable[[str], None]) -> Path:
    """The folder is named for the commit, so a run that is carried on keeps the same weights."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    say(f"Fetching {name}")
    if not sys.stderr.isatty():
        disable_progress_bars()
    for weights in _WEIGHTS:
        try:
            folder = Path(snapshot_download(name, allow_patterns=[*_SETTINGS, weights], ignore_patterns="*/*"))
        except Exception as error:  # its errors share no base class, and change with its HTTP library
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise UsageError(
                f"The model {name} is no folder here, and cannot be fetched from the Hugging Face hub ({cause}). "
                "Check its name, set HF_TOKEN if it is gated, or give a folder."
            ) from None
        if _has_weights(folder):
            break
    return folder


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
