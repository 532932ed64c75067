"""Notes each safetensors file that the job writes, which may lie outside its output folder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .job import current
from .wrapping import replaces


def install(module: Any) -> None:
    """transformers, peft and accelerate all save through this function."""
    job = current()

    @replaces(module, "save_file")
    def save_file(original: Callable[..., Any], tensors: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
        saved = original(tensors, filename, *arguments, **options)
        job.note_saved(filename)
        return saved
