"""What a task is given to work with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..protocol.records import Recorder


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

    def owns(self, index: int) -> bool:
        """Whether this rank is the one to do that share of work that all could do."""
        return index % self.world_size == self.rank

    def place_nvme(self, ds_config: dict[str, Any]) -> None:
        """Gives the scratch folder to each offload that names no path."""
        for section in ds_config.get("zero_optimization", {}).values():
            if isinstance(section, dict) and section.get("device") == "nvme":
                section.setdefault("nvme_path", str(self.scratch / "nvme"))
