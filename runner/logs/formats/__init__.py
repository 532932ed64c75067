"""The formats of logs. Every subclass of `base.LogFormat` in this folder is used."""

from __future__ import annotations

import functools
import pkgutil
from importlib import import_module

from .base import LogFormat


@functools.cache
def every() -> list[LogFormat]:
    """The formats, in the order in which they are asked whether they recognise a file."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    classes = sorted(LogFormat.__subclasses__(), key=lambda subclass: (subclass.order, subclass.__name__))
    return [subclass() for subclass in classes]
