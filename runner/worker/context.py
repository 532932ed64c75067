"""What a task is given to work with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..protocol.interleaving import Interleaving
from ..protocol.placement import Placement
from ..protocol.records import Recorder


@dataclass(frozen=True)
class Context:
    """Where this rank stands in its task, and where it writes."""

    rank: int
    local_rank: int
    world_size: int
    placement: Placement
    phase: int  # from 1. Each phase of a task has fresh processes
    scratch: Path  # shared by the ranks and phases, and removed when the attempt ends
    recorder: Recorder
    began: float = 0.0  # the rank's start, by `time.perf_counter`
    interleaving: Interleaving | None = None  # where a timed run takes its steps in turn with others

    @property
    def device(self) -> str:
        """As torch names it."""
        return self.placement.device

    def owns(self, index: int) -> bool:
        """Whether this rank takes item `index` of work that is spread over the ranks."""
        return index % self.world_size == self.rank

    def place_nvme(self, ds_config: dict[str, Any]) -> None:
        """Gives the scratch folder to each offload that names no path."""
        for section in ds_config.get("zero_optimization", {}).values():
            if isinstance(section, dict) and section.get("device") == "nvme":
                section.setdefault("nvme_path", str(self.scratch / "nvme"))
