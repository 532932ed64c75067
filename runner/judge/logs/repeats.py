"""What the baseline's repeats show of a log's noise."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from runner.judge.logs import curve, difference, first_points, tolerances
from runner.judge.logs.curve import CurveResult
from runner.judge.logs.difference import Difference
from runner.store.attempt import Attempt


class Repeats:
    """The further runs of one reference, each against that reference."""

    def __init__(self, reference: Attempt, runs: Sequence[Attempt]) -> None:
        self._reference = reference
        self.runs = list(runs)
        self._difference = functools.cache(self._measure)

    def differences(self, name: str, with_other_starts: bool) -> list[Difference]:
        """On one curve. Repeats with another seed say nothing of two runs that have the same."""
        found = []
        for index, (run, loss) in enumerate(zip(self.runs, self._losses, strict=True)):
            has_the_curve = name in run.traces and name in self._reference.traces
            if has_the_curve and (with_other_starts or not loss.starts_differently):
                found.append(self._difference(index, name))
        return [of_a_repeat for of_a_repeat in found if len(of_a_repeat)]

    @property
    def any_starts_differently(self) -> bool:
        """Whether one has another seed or order of data."""
        return any(loss.starts_differently for loss in self._losses)

    @property
    def start_alike(self) -> bool:
        """Whether there are any, and all keep to the reference through the first steps, as a seeded job's do."""
        return bool(self.runs) and not any(map(_leaves_at_once, self._losses))

    @functools.cached_property
    def _losses(self) -> list[CurveResult]:
        tolerance = tolerances.of("loss", self._reference.facts.get("precision", ""), None)
        return [curve.compare(self._difference(index, "loss"), tolerance, []) for index in range(len(self.runs))]

    def _measure(self, index: int, name: str) -> Difference:
        return difference.between(name, self.runs[index], self._reference)


def _leaves_at_once(loss: CurveResult) -> bool:
    if loss.departure is None or loss.departure.kind != "early":
        return loss.starts_differently
    point = loss.departure.point
    return point == 0 or int(loss.difference.steps[point]) <= first_points.CLOSE_STEPS
