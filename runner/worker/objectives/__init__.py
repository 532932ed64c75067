"""What a model is trained to do. Each objective is a module here that has an `OBJECTIVE`, a class."""

from __future__ import annotations

import functools
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.input_facts import read_facts

if TYPE_CHECKING:
    from .base import Objective


def find(name: str) -> type[Objective]:
    """The class of the objective in that module."""
    objective: type[Objective] = import_module(f".{name}", __name__).OBJECTIVE
    return objective


@functools.cache
def of(weights: str) -> Objective:
    """The objective of the model in a folder of weights, with the format of its rows."""
    from ..inputs.row_format import RowFormat

    facts = read_facts(Path(weights))
    return find(facts["objective"])(RowFormat.from_json(facts["row_format"]))
