"""How the judge is to treat a quantity that the worker records."""

from __future__ import annotations

from dataclasses import dataclass

# Each begins the name of a hash of a user's batches. The name of the model's input follows.
INTEGER_INPUT = "integer_input."
FLOAT_INPUT = "float_input."

# The size of a tensor's update is exact up to this many elements, and beyond that an estimate from a sketch.
SKETCH_ELEMENTS = 16411  # a prime, so that the rows of a matrix do not fall on each other
SKETCH_ERROR = 0.03  # relative, and five standard deviations. Two runs that both estimate share it


@dataclass(frozen=True)
class Measure:
    """Describes one recorded quantity or check. judge/measures.py has the built-in ones; a probe can declare more."""

    signal: str  # its name in findings, `bands.*` and waivers. Several measures can share one
    title: str  # begins the sentence of a finding
    exact: bool = False  # a setting or a count, which rounding cannot move
    pooled_with: str | None = None  # a measure of the same kind that has more samples of the noise
    against: str | None = None  # a measure of the same attempt that it is compared with, in place of the reference
    least_band: float = 0.0  # relative
    lossy_band: float | None = None  # the least relative band in a cell that quantises
