"""What turns the loop. To add a driver, write a subclass of `Driver` in a new file and name it here."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .driver import Driver

DRIVERS = {
    "reference": "reference.Reference",
    "engine": "engine.Engine",
}


def find(name: str) -> type[Driver]:
    """Imported on demand, so that a library which one driver needs cannot break another."""
    module, _, attribute = DRIVERS[name].partition(".")
    driver: type[Driver] = getattr(import_module(f".{module}", __name__), attribute)
    return driver
