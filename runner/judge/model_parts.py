"""Finds the parts of a model that its cells did not train."""

from __future__ import annotations

import re
from collections.abc import Sequence

from runner.plan.cells import Cell
from runner.protocol.peft_methods import TRAIN_NO_LAYER
from runner.store.attempt import Evidence

_LAYERED_PART = re.compile(r"(.*?)\.\d+\.")  # the path of a list of layers


def untested(cells: Sequence[Cell], evidence: Evidence, stack: str) -> dict[str, str]:
    """By the name of each such part, why. The cells are those of one model, for one task or several."""
    facts = [evidence.model_facts(cell.model, cell.task) for cell in cells]
    left_out = [set(of_a_task["left_out"]) for of_a_task in facts if "left_out" in of_a_task]
    reasons = dict.fromkeys(sorted(set.intersection(*left_out)) if left_out else (), "is not in the class for its task")
    return reasons | dict.fromkeys(_without_gradients(cells, evidence, stack), "gets no gradient from the batches")


def _without_gradients(cells: Sequence[Cell], evidence: Evidence, stack: str) -> list[str]:
    """Whole lists of layers. A single layer, expert or tensor may go unused by design."""
    with_gradient: set[str] = set()
    layered: set[str] = set()
    cells = [cell for cell in cells if cell.axes["adapter"] not in TRAIN_NO_LAYER]
    attempts = [attempt for cell in cells for attempt in evidence.of(stack, cell.id) if attempt.status == "ok"]
    for trace in filter(None, (attempt.traces.get("gradients") for attempt in attempts)):
        for tensor, norm in zip(trace.tensors, trace.sizes[0], strict=True):
            name = tensor.removeprefix("base_model.model.")  # which peft puts before each
            if layers := _LAYERED_PART.match(name):
                layered.add(layers[1])
            if norm != 0:
                with_gradient.add(name)
    reached = {path for name in with_gradient for path in _paths_to(name)}
    if not reached:
        return []
    unreached = (next((path for path in _paths_to(name) if path not in reached), None) for name in layered)
    return sorted(set(filter(None, unreached)))


def _paths_to(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
