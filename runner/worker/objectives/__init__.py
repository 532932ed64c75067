"""What a model is trained to do. Each objective is a module here that has an `OBJECTIVE`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Objective


def find(name: str) -> Objective:
    """The objective that a task's spec names."""
    objective: Objective = import_module(f".{name}", __name__).OBJECTIVE
    return objective
