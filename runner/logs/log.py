"""The curves of one training run."""

from __future__ import annotations

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_SAMPLE = 1000  # so many points tell how a log is numbered


class Curve(NamedTuple):
    """One measure, by ascending step. The values are an `array`, and the steps an `array` or a `range`."""

    steps: Sequence[int]
    values: Sequence[float]

    @classmethod
    def of(cls, points: Mapping[int, float]) -> Curve:
        """From values by step, in any order."""
        steps = sorted(points)
        return cls(array("q", steps), array("d", map(points.__getitem__, steps)))

    def points(self) -> dict[int, float]:
        """Its values by step."""
        return dict(zip(self.steps, self.values, strict=True))

    def non_finite(self) -> dict[int, float]:
        """Its NaNs and infinities, by step."""
        if math.isfinite(sum(self.values)):
            return {}
        return {step: value for step, value in self.points().items() if not math.isfinite(value)}


@dataclass(frozen=True)
class Log:
    """It always has a `loss`. Times are in seconds and memory is in bytes, except for the measures in `no_unit`."""

    curves: dict[str, Curve]
    format: str = ""  # logs of one format should hold the same series
    may_drop_nans: bool = False  # a value that it lacks may have been NaN
    names: dict[str, str] = field(default_factory=dict)  # by measure, the name that it was logged under
    no_unit: list[str] = field(default_factory=list)  # measures whose name does not give their unit
    counters: list[str] = field(default_factory=list)  # the names of its steps, epochs and ranks
    unjudged: list[str] = field(default_factory=list)  # the names of its other series
    notes: list[str] = field(default_factory=list)  # what was assumed
    counted: bool = False  # it names no steps, so its rows were counted
    epochs: Curve | None = None  # where Trainer wrote it
    resolution: dict[str, float] = field(default_factory=dict)  # by measure, the last decimal place that is shown

    @property
    def steps(self) -> Sequence[int]:
        """Those that have a loss."""
        return self.curves["loss"].steps

    @property
    def interval(self) -> int:
        """The commonest number of steps from one loss to the next."""
        gaps = Counter(after - before for before, after in itertools.pairwise(self.steps[:_SAMPLE]))
        return max(gaps, key=lambda gap: (gaps[gap], gap), default=max(1, self.steps[0]))

    def with_note(self, note: str) -> Log:
        """With one more assumption."""
        return replace(self, notes=[*self.notes, note])

    def with_curve(self, measure: str, curve: Curve) -> Log:
        """With that curve added or replaced."""
        return replace(self, curves=self.curves | {measure: curve})

    def from_step_one(self) -> Log:
        """Counted from 1, if it counts from 0. Lightning does, so its log of every tenth step has 9, 19 and so on."""
        interval = self.interval
        one_short = interval > 2 and len(self.steps) > 1 and all((step + 1) % interval == 0 for step in self.steps[:3])
        return self.one_step_later() if self.steps[0] == 0 or one_short else self

    def one_step_later(self) -> Log:
        """With 1 added to every step."""
        curves = {name: Curve(_plus_one(curve.steps), curve.values) for name, curve in self.curves.items()}
        return replace(self, curves=curves).with_note("A log that counts its steps from 0 is counted from 1.")


def _plus_one(steps: Sequence[int]) -> Sequence[int]:
    if isinstance(steps, range):
        return range(steps.start + 1, steps.stop + 1, steps.step)
    return array("q", [step + 1 for step in steps])
