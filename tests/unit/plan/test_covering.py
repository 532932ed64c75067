"""The release sweep against brute force: what is valid is found here by planning plain products."""

import itertools
import subprocess
import sys

import pytest

from runner.errors import UsageError
from runner.plan import request

TRIPLE_AXES = ("zero_stage", "offload", "grad_accum", "precision", "driver")


def cells(*arguments, gpus=0):
    """Without the single cells that the release sweep has beside its covering array."""
    alone = ("include=[]", "~optional")
    return [cell.axes for cell in request.read([*arguments, *alone], gpus=gpus).plan.cells]


def combinations_in(points, names):
    return {tuple(point[name] for name in names) for point in points}


def product(**values):
    return cells(
        *(f"matrix.{name}={','.join(map(str, axis_values))}" for name, axis_values in values.items()), "steps=6"
    )


@pytest.fixture(scope="module")
def release():
    return cells("+sweep=release")


def values_of(points, *names):
    return {name: sorted({point[name] for point in points}) for name in names}


def test_every_valid_triple_of_the_training_axes_is_in_a_cell_that_trains(release):
    training = [point for point in release if (point["scenario"], point["parallel"]) == ("train", "zero")]
    valid = product(**values_of(release, *TRIPLE_AXES))
    assert len(valid) == 9 * 2 * 2 * 5
    for names in itertools.combinations(TRIPLE_AXES, 3):
        assert combinations_in(training, names) == combinations_in(valid, names)


def test_every_stage_meets_every_precision_in_every_scenario(release):
    on_deepspeed = [point for point in release if point["parallel"] == "zero" and point["driver"] != "engine_autograd"]
    assert len(combinations_in(on_deepspeed, ("zero_stage", "precision", "scenario"))) == 4 * 2 * 7


def test_every_valid_pair_is_covered(release):
    bound = ("zero_stage", "offload", "hpz", "nodes", "driver", "scenario", "resume_from", "parallel", "adapter")
    valid = product(**values_of(release, *bound), model=["tiny-llama"])
    for names in itertools.combinations(bound, 2):
        assert combinations_in(release, names) == combinations_in(valid, names), names
    free = ("precision", "grad_accum", "attention", "optimizer", "checkpointing", "clipping", "rows")
    for first, second in itertools.product(free, (*bound, *free, "model")):
        if first != second:
            every = set(itertools.product(*values_of(release, first, second).values()))
            assert combinations_in(release, (first, second)) == every - {
                ("sgd", "universal")
            }  # only Adam's state converts


def test_a_triple_counts_only_in_a_cell_that_could_show_a_small_fault_in_it(release):
    plain = {"precision": "fp32", "adapter": "none", "optimizer": "adamw", "scenario": "train", "parallel": "zero"}
    sensitive = [point for point in release if plain.items() <= point.items()]
    assert len(combinations_in(sensitive, ("zero_stage", "grad_accum", "driver"))) == 4 * 2 * 5


def test_it_is_small_and_compiles_nothing(release):
    assert len(release) <= 200
    assert not [point for point in release if point["optimizer"] == "deepspeed" or point["offload"] == "nvme"]


def test_it_is_the_same_in_every_process():
    command = [sys.executable, "-m", "runner", "plan", "+sweep=release", "matrix.precision=bf16", "--json"]
    first, second = (subprocess.check_output(command, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second


def test_a_narrowed_space_is_covered_anew():
    narrowed = cells("+sweep=release", "matrix.zero_stage=2", "matrix.driver=engine_autograd")
    assert combinations_in(narrowed, ("zero_stage", "driver")) == {(2, "engine_autograd")}
    assert len(combinations_in(narrowed, ("model", "scenario"))) == 4 * 6


def test_fp16_joins_on_gpus_or_when_asked_for():
    assert combinations_in(cells("+sweep=release", "matrix.scenario=train", gpus=4), ["precision"]) == {
        ("fp32",),
        ("bf16",),
        ("fp16",),
    }
    assert combinations_in(
        cells("+sweep=release", "matrix.scenario=train", "matrix.precision=fp16"), ["precision"]
    ) == {("fp16",)}


def test_cells_picks_from_a_sweep_by_id():
    assert combinations_in(cells("+sweep=hpz", "cells=*-hpz2-*"), ("hpz", "nodes")) == {(2, 1), (2, 2)}
    with pytest.raises(UsageError, match="Did you mean tiny-llama-z3-n2-fp32"):
        cells("+sweep=hpz", "cells=tiny-llama-z3-n2-fp3")


@pytest.mark.parametrize("sweep", ["smoke", "full", "two-models", "autograd", "loading", "tensor-parallel", "hpz-24b"])
def test_every_shipped_sweep_plans(sweep):
    planned = request.read([f"+sweep={sweep}"]).plan
    assert planned.cells
    assert not planned.skipped
