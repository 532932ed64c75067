"""What a task is given to work with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from .records import Recorder


@dataclass(frozen=True)
class Context:
    rank: int
    local_rank: int
    world_size: int
    device: str
    phase: int
    scratch: Path
    recorder: Recorder
    began: float = 0.0  # the rank's start, by `time.perf_counter`
