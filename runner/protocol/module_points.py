"""The quantities that a traced run records of each module at each step. Each is called a point."""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal[
    "start",  # a master weight, before the step
    "input",
    "weight",  # as the module computes with it: gathered, and in its precision
    "output",
    "loss",  # the judge adds this one, from the step's own record
    "output_gradient",
    "weight_gradient",  # as this rank's backward passes compute it
    "input_gradient",  # only what this module passes back, where several share an input
    "reduced_gradient",
    "updated",  # a master weight, after the step
]
# Every rank records the whole of these. Of the others it records its own rows' part, and the parts add up.
WHOLE = ("start", "weight", "reduced_gradient", "updated")
OF_A_PARAMETER = (*WHOLE, "weight_gradient")


class ModulePoint(NamedTuple):
    """Its recorded value is a count of elements, and then the projections of a fingerprint."""

    kind: Kind
    name: str  # of a parameter or a module. The model's own is empty
    call: int = 1  # a module may be called several times in one forward pass

    @property
    def module(self) -> str:
        """The module that it belongs to."""
        return self.name.rpartition(".")[0] if self.kind in OF_A_PARAMETER else self.name
