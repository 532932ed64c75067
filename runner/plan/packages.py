"""Which cells run which library.

An import is not enough: transformers imports several libraries wherever they are installed, which tests nothing.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.formatting import listing
from runner.plan.axes import PEFT_METHODS, WITH_DEEPSPEED, Axes, Point, Value
from runner.plan.sides import WHOLE_STACK_KEYS, Side
from runner.protocol.drivers import ON_TRL

_MOST_VALUES_NAMED = 4


@dataclass(frozen=True)
class Usage:
    """A library runs in the cells that have one of these values on this axis."""

    axis: str
    values: tuple[Value, ...]

    def holds(self, cell: Axes) -> bool:
        """Tells whether a cell with these axes runs the library."""
        return cell[self.axis] in self.values

    @property
    def cure(self) -> str:
        """Tells the user how to add a cell that runs the library."""
        values = (
            listing(self.values, "or") if len(self.values) <= _MOST_VALUES_NAMED else f"{self.values[0]} and its like"
        )
        return f"Only cells with {self.axis}={values} run it. Add matrix.{self.axis}={self.values[0]}."


USAGE = {
    "deepspeed": Usage("parallel", WITH_DEEPSPEED),
    "accelerate": Usage("driver", ("trainer", "accelerate", *ON_TRL)),
    "peft": Usage("adapter", (*PEFT_METHODS, "qlora")),
    "trl": Usage("driver", ON_TRL),
    "bitsandbytes": Usage("adapter", ("qlora",)),
    "flash-attn": Usage("attention", ("flash",)),
}
# By package, the changes to a plain cell that run it. Every cell runs transformers' models, but not its Trainer.
VARIANTS: dict[str, list[Point]] = {
    "transformers": [{"driver": "trainer"}],
    "accelerate": [{"driver": "trainer"}, {"driver": "accelerate"}],
    "peft": [{"adapter": "lora"}],
    "trl": [{"driver": "sft"}, {"driver": "dpo"}],
    "bitsandbytes": [{"adapter": "qlora"}],
    "flash-attn": [{"attention": "flash", "precision": "bf16"}],
}
TRAINING_LIBRARIES = frozenset({*USAGE, "torch", "transformers"})
_IN_EVERY_STACK = ("transformers", "accelerate")


def may_change(sides: Sequence[Side]) -> set[str]:
    """Finds the packages that a run is meant to test, as far as that is known before its stacks are resolved."""
    baseline, *candidates = sides
    if not candidates:
        return baseline.pins.keys() & USAGE.keys()
    changing = set()
    for candidate in candidates:
        changing |= {name for name, pin in candidate.pins.items() if pin != baseline.pins.get(name)}
        if candidate.sources.keys() & WHOLE_STACK_KEYS:
            changing.update(_IN_EVERY_STACK)
        if file := candidate.sources.get("requirements"):
            changing |= _listed_in(Path(file).expanduser())
    return changing


def _listed_in(requirements: Path) -> set[str]:
    """Finds the packages of VARIANTS in a requirements file. A missing file is refused when the stacks are resolved."""
    if not requirements.is_file():
        return set()
    names = re.findall(r"(?m)^\s*([\w.-]+)", requirements.read_text(encoding="utf-8-sig", errors="replace"))
    return {name.lower().replace("_", "-") for name in names} & VARIANTS.keys()
