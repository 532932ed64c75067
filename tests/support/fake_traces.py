"""Made-up traced runs of a model with two linear layers, for the rules that place a fault."""

from dataclasses import replace

import numpy as np

from runner.judge.location import traced_runs
from runner.protocol.module_points import WHOLE, ModulePoint
from tests.support.fake_evidence import healthy

_LAYERS = ("block.up", "block.down")
_WEIGHTS = [f"{layer}.weight" for layer in _LAYERS]
POINTS = [
    *(ModulePoint("start", name) for name in _WEIGHTS),
    ModulePoint("input", "block"),
    *(
        point
        for layer in _LAYERS
        for point in (
            ModulePoint("input", layer),
            ModulePoint("weight", f"{layer}.weight"),
            ModulePoint("output", layer),
        )
    ),
    ModulePoint("output", "block"),
    *(
        point
        for layer in reversed(_LAYERS)
        for point in (
            ModulePoint("output_gradient", layer),
            ModulePoint("weight_gradient", f"{layer}.weight"),
            ModulePoint("input_gradient", layer),
        )
    ),
    *(ModulePoint(kind, name) for kind in ("reduced_gradient", "updated") for name in _WEIGHTS),
]


def traced(steps=range(1, 13), ranks=2, noise=0.0, seed=0, precision="fp32"):
    """The ranks' parts add up to the same values, however many they are."""
    rounding = np.random.default_rng(seed)
    modules = {}
    for step in steps:
        values = np.random.default_rng(step).normal(size=(len(POINTS), 16))
        share = np.array([[1 if point.kind in WHOLE else 1 / ranks] for point in POINTS])
        values *= share * (1 + noise * rounding.normal(size=values.shape))
        counts = [64 if point.name.endswith("weight") else 64 / ranks for point in POINTS]
        rows = np.column_stack([counts, values])
        modules[step] = [dict(zip(POINTS, rows.copy(), strict=True)) for _ in range(ranks)]
    return replace(healthy(), modules=modules, facts={"precision": precision})


def wrong_from(attempt, first, factor=1.5, step=1, ranks=(0, 1), alone=False):
    """That point is scaled on those ranks. Unless it is `alone`, all that is computed after it is wrong too."""
    for number, by_rank in attempt.modules.items():
        for rank, points in enumerate(by_rank):
            for index, point in enumerate(POINTS):
                if (number, point) == (step, first) and rank in ranks:
                    points[point][1:] *= factor
                elif (number, index) > (step, POINTS.index(first)) and not alone:
                    points[point][1:] *= np.linspace(2, 3, 16)
    return attempt


def with_traces(run, failing, expected=None, noisy=None):
    """Gives a `Run` whose cell fails the three traced runs that it asks for."""
    runs = traced_runs.of(run.manifest, run.evidence, run.manifest.candidates[0], run.cell())
    attempts = (failing, expected or traced(), noisy or traced(noise=1e-6, seed=1))
    for asked, attempt in zip((runs.failing, runs.expected, runs.noisy), attempts, strict=True):
        run.set(asked.stack, attempt, task=asked.task)
    return run
