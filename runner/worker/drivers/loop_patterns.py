"""Finds the hooks of a cell's `loop`."""

from __future__ import annotations

from importlib import import_module

from ...protocol.loops import LOOPS
from ...protocol.task_specs import TrainingSpec
from ..loops.base import Loop


def create(spec: TrainingSpec) -> Loop:
    """A new object, which a driver keeps for the whole run."""
    module, _, name = LOOPS[spec.loop].hooks.partition(".")
    loop: Loop = getattr(import_module(f"..loops.{module}", __package__), name)()
    return loop
