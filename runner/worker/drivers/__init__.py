"""The training loops. Each is a subclass of `Driver`, named in protocol/drivers.py."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from ...protocol.drivers import DRIVERS

if TYPE_CHECKING:
    from ...protocol.task_specs import TrainingSpec
    from ..context import Context
    from ..inputs.rows import Rows
    from .driver import Driver

# Outside plain ZeRO, `engine` means the same hand-written loop on that strategy's own interface.
_RAW_LOOPS = {
    "ddp": "torch_loop.Ddp",
    "fsdp": "torch_loop.Fsdp",
    "fsdp2": "torch_loop.Fsdp2",
    "tp": "torch_loop.TensorParallel",
    "pipeline": "pipeline.Pipeline",
    "ulysses": "ulysses.Ulysses",
    "autoep": "experts.AutoEp",
    "moe": "experts.MoeLayers",
}


def create(context: Context, spec: TrainingSpec, rows: Rows) -> Driver:
    """The cell's driver. It is imported on demand, so that a library which one driver needs cannot break another."""
    raw = _RAW_LOOPS.get(spec.parallel) if spec.driver == "engine" else None
    module, _, attribute = (raw or DRIVERS[spec.driver]).partition(".")
    driver: Driver = getattr(import_module(f".{module}", __name__), attribute)(context, spec, rows)
    return driver
