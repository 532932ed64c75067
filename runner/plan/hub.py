"""Downloads a model's files from the Hugging Face hub, or finds them in its cache."""

from __future__ import annotations

import sys
from pathlib import Path

from runner.errors import UsageError


def download(name: str, patterns: list[str]) -> Path:
    """Returns the folder of the top-level files that match. Raises UsageError if they cannot be had.

    The folder is named for the commit, so a run that is carried on keeps the same files.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # its errors share no base class, and change with its HTTP library
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UsageError(
            f"The model {name} is no folder here, and cannot be fetched from the Hugging Face hub ({cause}). "
            "Check its name, set HF_TOKEN if it is gated, or give a folder."
        ) from None
