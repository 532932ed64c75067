"""What turns the loop. To add a driver, write a subclass of `Driver` in a new file and name it here."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..context import Context
    from ..inputs.rows import Rows
    from ..protocol import Training
    from .driver import Driver

DRIVERS = {
    "reference": "reference.Reference",
    "engine": "engine.Engine",
    "engine_autograd": "engine.AutogradEngine",
    "engine_manual": "engine.ManualEngine",
    "trainer": "trainer.TransformersTrainer",
    "accelerate": "accelerate_loop.AccelerateLoop",
}
# Outside DeepSpeed, `engine` means the same hand-written loop on that strategy's own interface.
_RAW_LOOPS = {"ddp": "torch_loop.Ddp", "fsdp2": "torch_loop.Fsdp2", "tp": "torch_loop.TensorParallel"}


def make(context: Context, spec: Training, rows: Rows) -> Driver:
    """Imported on demand, so that a library which one driver needs cannot break another."""
    raw = _RAW_LOOPS.get(spec.parallel) if spec.driver == "engine" else None
    module, _, attribute = (raw or DRIVERS[spec.driver]).partition(".")
    driver: Driver = getattr(import_module(f".{module}", __name__), attribute)(context, spec, rows)
    return driver
