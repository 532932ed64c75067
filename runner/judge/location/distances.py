"""How far each point of a traced run is from the expected run's, in bands. docs/locating.md gives the reasons."""

from __future__ import annotations

import math
import typing
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from runner.judge.noise import ALARM, ALL_NOISE, CANCELLED_BAND, TINY
from runner.judge.verdict import Phase
from runner.protocol.module_points import OF_A_PARAMETER, WHOLE, Kind, ModulePoint
from runner.store.attempt import Array, Attempt, TracedStep

PHASE_OF: dict[Kind, Phase] = {
    "start": "loading",
    "input": "forward",
    "weight": "forward",
    "output": "forward",
    "loss": "forward",
    "output_gradient": "backward",
    "weight_gradient": "backward",
    "input_gradient": "backward",
    "reduced_gradient": "reduction",
    "updated": "update",
}
_WEIGHT_OF: dict[Kind, Kind] = {"weight_gradient": "weight", "reduced_gradient": "start"}
LOSS = ModulePoint("loss", "")
_ROUNDING = {"fp32": 2e-6, "fp16": 2.0**-11, "bf16": 2.0**-8}  # of one operation, relative
_UPDATE_ROUNDING = 1e-4
_MASTER_ROUNDING = float(np.finfo(np.float32).eps)
# Adam magnifies the rounding of near-zero gradients, rarely enough for one repeat to miss it.
_FLOORS = {"start": _MASTER_ROUNDING, "updated": 4e-4}
_POOLED_STEPS = 2  # on each side. A rare event, such as a token's going to another expert, may miss one step's repeat
_TYPICAL = 0.9  # the quantile of a kind's noise below which no point is held


@dataclass(frozen=True)
class Distance:
    """One point at one step."""

    point: ModulePoint
    apart: float
    relative: float  # to the expected value's size
    excess: float  # above 1 is wrong; infinite if the value is not finite
    ranks: tuple[int, ...]  # those that are wrong, where they can be told
    factor: float  # its size over the expected one

    @property
    def phase(self) -> Phase:
        """The part of the step that computes it."""
        return PHASE_OF[self.point.kind]


@dataclass(frozen=True)
class StepDistances:
    """The points of one step that could be compared, in the order in which they are computed."""

    step: int
    distances: list[Distance]
    unseen: set[Phase]  # those of which too little could be compared to clear them
    backward_scale: float  # by which the gradient of the loss differs. The backward distances are without it


@dataclass(frozen=True)
class _Pair:
    """A point's values in two runs, with a row for each rank."""

    observed: Array
    expected: Array
    is_whole: bool

    def apart(self) -> float:
        if self.is_whole:
            return float(self.apart_by_rank().max())
        return _size(self.observed.sum(axis=0) - self.expected.sum(axis=0))

    def apart_by_rank(self) -> Array:
        """Where the runs have different ranks, only a whole tensor or a value that is not finite can be compared."""
        if len(self.observed) == len(self.expected):
            expected = self.expected
        else:
            expected = self.expected[:1] if self.is_whole else self.observed
        return np.array([_size(row) for row in self.observed - expected])

    def size(self, values: Array) -> float:
        return _size(values[0] if self.is_whole else values.sum(axis=0))


def between(failing: Attempt, expected: Attempt, noisy: Attempt, resumed: bool = False) -> list[StepDistances]:
    """Compares each step that all three recorded. If `resumed`, `failing` is compared with itself before the break."""
    observed_steps = _with_losses(failing, resumed)
    usual_steps = _with_losses(expected, resumed=False)
    expected_steps = _with_losses(failing, resumed=False) if resumed else usual_steps
    noisy_steps = _with_losses(noisy, resumed=False)
    comparison = _Comparison(_ROUNDING.get(failing.facts.get("precision", ""), _ROUNDING["fp32"]))
    applied = failing.series("applied")
    steps = sorted(observed_steps.keys() & expected_steps.keys() & usual_steps.keys() & noisy_steps.keys())
    compared = []
    with np.errstate(all="ignore"):
        noise = {step: _noise(noisy_steps[step], usual_steps[step]) for step in steps}
        for step in steps:
            phases = set(typing.get_args(Phase))
            if step - 1 in observed_steps:  # whose update has been compared
                phases.remove("loading")
            if failing.facts.get("precision") == "fp16" and not applied.get(step, True):
                phases &= {"loading", "forward"}
            pooled = _pooled(noise, step)
            compared.append(comparison.of_step(step, observed_steps[step], expected_steps[step], pooled, phases))
    return compared


class _Comparison:
    """Goes through the points in order, and remembers whether the runs are still bitwise equal."""

    def __init__(self, rounding: float) -> None:
        self._rounding = rounding
        self._equal_so_far = True

    def of_step(
        self, step: int, observed: TracedStep, expected: TracedStep, noise: dict[ModulePoint, float], phases: set[Phase]
    ) -> StepDistances:
        pairs = {point: pair for point, pair in _pairs(observed, expected).items() if PHASE_OF[point.kind] in phases}
        scale = _backward_scale(pairs)
        typical_noise = _typical(noise)
        distances = []
        for point, unscaled in pairs.items():
            pair = replace(unscaled, observed=unscaled.observed / scale) if _is_backward(point) else unscaled
            size = pair.size(pair.expected)
            if not math.isfinite(size):
                continue
            band = max(size, TINY) * self._relative_band(point, noise.get(point, 0), typical_noise[point.kind])
            if point.kind == "updated":
                band += ALARM * _MASTER_ROUNDING * _size(expected[0][point][1:])
            apart = pair.apart()
            self._equal_so_far &= apart == 0
            ranks = () if point == LOSS else _wrong_ranks(pair, unscaled, band)
            factor = pair.size(pair.observed) / max(size, TINY)
            distances.append(Distance(point, apart, apart / max(size, TINY), apart / band, ranks, factor))
        return StepDistances(step, distances, _unseen(pairs, expected), scale)

    def _relative_band(self, point: ModulePoint, own_noise: float, typical_noise: float) -> float:
        """While the runs are equal, a point's inputs are too, and only its own rounding can differ."""
        if point.kind == "updated" and self._equal_so_far:
            return ALARM * _UPDATE_ROUNDING
        if own_noise > ALL_NOISE:  # as the gradient of attention's keys, summed over the tokens
            return CANCELLED_BAND * own_noise
        if point.kind in _FLOORS:
            return ALARM * max(own_noise, typical_noise, _FLOORS[point.kind])
        if self._equal_so_far and typical_noise:  # a sum that nearly cancels has more than the typical rounding
            return ALARM * self._rounding * max(1.0, own_noise / typical_noise)
        return ALARM * max(own_noise, typical_noise, self._rounding)


def _noise(noisy: TracedStep, usual: TracedStep) -> dict[ModulePoint, float]:
    """How far the repeat has moved each point, relative to its size. It is zero where that is not finite."""
    noise = {}
    for point, pair in _pairs(noisy, usual).items():
        relative = pair.apart() / max(pair.size(pair.expected), TINY)
        noise[point] = relative if math.isfinite(relative) else 0.0
    return noise


def _pooled(noise: dict[int, dict[ModulePoint, float]], step: int) -> dict[ModulePoint, float]:
    """The most of each point's noise near that step. A weight whose gradient is all noise takes that gradient's."""
    nearby = [noise[other] for other in noise if abs(other - step) <= _POOLED_STEPS]
    pooled = {point: max(of_a_step.get(point, 0) for of_a_step in nearby) for point in noise[step]}
    for point in pooled:
        of_its_gradient = pooled.get(ModulePoint("reduced_gradient", point.name), 0)
        if point.kind == "start":  # which at step 1 has none
            pooled[point] = noise[step][point]
        elif point.kind in ("weight", "updated") and of_its_gradient > ALL_NOISE:
            pooled[point] = of_its_gradient
    return pooled


def _wrong_ranks(pair: _Pair, unscaled: _Pair, band: float) -> tuple[int, ...]:
    """One rank's wrong scale moves the sum's, so a rank is right if it is so either with that scale or without."""
    apart = np.minimum(pair.apart_by_rank(), unscaled.apart_by_rank())
    return tuple(np.flatnonzero(apart > (band if pair.is_whole else band / len(apart))).tolist())


def _with_losses(attempt: Attempt, resumed: bool) -> dict[int, TracedStep]:
    """Only the mean of the ranks' losses is stored, so it counts as the first rank's."""
    losses = attempt.series("resumed_loss" if resumed else "loss")
    steps = {}
    for step, by_rank in (attempt.resumed_modules if resumed else attempt.modules).items():
        if step in losses:
            steps[step] = [by_rank[0] | {LOSS: np.array([1.0, losses[step]])}, *by_rank[1:]]
    return steps


def _pairs(observed: TracedStep, expected: TracedStep) -> dict[ModulePoint, _Pair]:
    """The points that cover the same elements in both runs, by phase and then in the order of the expected run."""
    phases = typing.get_args(Phase)
    points = dict.fromkeys(point for points in expected for point in points)
    unused = _unused(observed, expected)
    pairs = {}
    for point in sorted(points, key=lambda point: (phases.index(PHASE_OF[point.kind]), point == LOSS)):
        width = next(len(points[point]) for points in expected if point in points)
        first = _values(observed, point, width)
        second = _values(expected, point, width)
        if _cover_the_same(point, first[:, 0], second[:, 0], observed) and point not in unused:
            pairs[point] = _Pair(first[:, 1:], second[:, 1:], point.kind in WHOLE)
    return pairs


def _values(by_rank: TracedStep, point: ModulePoint, width: int) -> Array:
    """By rank, the count of elements and the projections. For an update, those are of the change."""
    values = np.array([points.get(point, np.zeros(width)) for points in by_rank])
    if point.kind == "updated":
        values[:, 1:] -= _values(by_rank, ModulePoint("start", point.name), width)[:, 1:]
    return values


def _cover_the_same(point: ModulePoint, counts: Array, expected_counts: Array, observed: TracedStep) -> bool:
    if point.kind not in OF_A_PARAMETER:
        return bool(counts.sum() == expected_counts.sum())
    if not counts.any():  # a weight that gets no gradient at all is compared as one that gets zero
        return point.kind in _WEIGHT_OF and ModulePoint(_WEIGHT_OF[point.kind], point.name) in observed[0]
    if point.kind == "weight":  # an expert may get no token on some rank
        return bool((counts == expected_counts[0]).all() and expected_counts.all())
    return bool(counts.max() == expected_counts.max())


def _unused(observed: TracedStep, expected: TracedStep) -> set[ModulePoint]:
    """The points that may rightly differ, since ZeRO decays a weight that has no gradient and plain PyTorch does not.

    They are the updates of those weights. Once any has moved, they include all that the loss does not depend on.
    """
    first = observed[0]
    second = expected[0]
    gradients = [point for point in first.keys() & second.keys() if point.kind == "reduced_gradient"]
    idle = [point.name for point in gradients if not (first[point][1:].any() or second[point][1:].any())]
    unused = {ModulePoint("updated", name) for name in idle}
    if any(not np.array_equal(first[start], second[start]) for start in (ModulePoint("start", name) for name in idle)):
        with_a_gradient = {point.module for point in second if point.kind == "output_gradient"}
        of_the_forward_pass = [point for point in second if point.kind in ("input", "weight", "output")]
        unused.update(point for point in of_the_forward_pass if point.module not in with_a_gradient)
    return unused


def _backward_scale(pairs: dict[ModulePoint, _Pair]) -> float:
    """Libraries divide by the accumulation, the ranks and fp16's scale at different times, all of them rightly."""
    first = next((pair for point, pair in pairs.items() if _is_backward(point)), None)
    scale = first.size(first.observed) / max(first.size(first.expected), TINY) if first else 1.0
    return scale if 0 < scale < math.inf else 1.0


def _typical(noise: dict[ModulePoint, float]) -> dict[Kind, float]:
    by_kind = defaultdict(list)
    for point, relative in noise.items():
        if 0 < relative <= ALL_NOISE:
            by_kind[point.kind].append(relative)
    typical = {kind: float(np.quantile(by_kind[kind] or [0], _TYPICAL)) for kind in PHASE_OF}
    return typical | {"loss": typical["output"]}  # one number's noise can be near zero by chance


def _unseen(pairs: dict[ModulePoint, _Pair], expected: TracedStep) -> set[Phase]:
    """As where the stacks pad their batches differently, or the model is compiled."""
    needed: dict[Phase, Kind] = {"forward": "output", "backward": "weight_gradient", "reduction": "reduced_gradient"}
    unseen = set()
    for phase, kind in needed.items():
        compared = sum(point.kind == kind for point in pairs)
        if compared <= sum(point.kind == kind for point in expected[0]) / 2:
            unseen.add(phase)
    return unseen


def _is_backward(point: ModulePoint) -> bool:
    return PHASE_OF[point.kind] == "backward"


def _size(projections: Array) -> float:
    size = float(np.sqrt(np.mean(projections**2)))
    return math.inf if math.isnan(size) else size
