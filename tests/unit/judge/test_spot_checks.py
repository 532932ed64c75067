"""The few cells that a sweep times unasked."""

import numpy as np
import pytest

from runner.plan import request
from runner.report import scope
from tests.support.fake_costs import clocked, timed

RELEASE = ("+sweep=release", "candidate.deepspeed=0.18.6")


def checked(factor, scatter, count):
    pairs = [(clocked(0.1), clocked(0.1 * factor * np.exp(scatter * (-1) ** number))) for number in range(count)]
    of_each_cell = lambda cell: pairs if cell.axes["zero_stage"] == 2 else []  # noqa: E731
    return timed(
        of_each_cell, "matrix.zero_stage=2,3", "candidate.env.A=1", asked="timing.spot_checks=[{zero_stage:2}]"
    )


def test_the_release_sweep_times_three_plain_cells_and_one_is_deep():
    plan = request.read(RELEASE).plan
    cells = [cell for cell in plan.cells if plan.is_timed(cell)]
    assert sorted((cell.axes["zero_stage"], cell.model) for cell in cells) == [
        (2, "tiny-llama"),
        (3, "tiny-deep"),
        (3, "tiny-llama"),
    ]
    assert {(cell.nodes, cell.axes["scenario"]) for cell in cells} == {(1, "train")}


def test_a_cell_that_is_run_by_itself_is_timed_only_if_its_sweep_times_it():
    assert request.read([*RELEASE, "cells=tiny-deep-z3-n1-fp32"]).plan.timed.spot_checks == ["tiny-deep-z3-n1-fp32"]
    assert request.read([*RELEASE, "cells=tiny-tied-z2-*"]).plan.timed is None


def test_the_user_can_time_all_cells_or_none():
    assert request.read([*RELEASE, "timing.enabled=true"]).plan.times_every_cell
    assert request.read([*RELEASE, "timing.enabled=false"]).plan.timed is None


def test_one_stack_and_ranks_that_share_a_gpu_have_no_spot_checks():
    assert request.read(["+sweep=release"]).plan.timed is None
    assert request.read(RELEASE, gpus=1).plan.timed is None


@pytest.mark.parametrize(
    ("factor", "scatter", "pairs", "outcome", "pairs_wanted"),
    [
        (1.0, 0.001, 6, "pass", 0),
        (1.2, 0.01, 6, "regression", 0),
        (1.0, 0.05, 6, "pass", 0),  # it rules out 14%
        (1.08, 0.05, 6, "incomplete", 12),  # it looks worse
        (1.0, 0.15, 6, "incomplete", 24),  # it could hide 49%
        (1.0, 0.15, 24, "pass", 0),
        (0.9, 0.28, 24, "pass", 0),  # its interval is over 25% wide, and ends below 1.25
        (1.0, 0.3, 24, "incomplete", 0),
        (1.15, 0.15, 24, "incomplete", 0),  # its interval is under 25% wide, and ends above 1.25
    ],
)
def test_noise_leaves_a_spot_check_undecided_only_if_it_could_hide_a_quarter(
    factor, scatter, pairs, outcome, pairs_wanted
):
    timed_cell, other = checked(factor, scatter, pairs).verdict().cells
    assert (timed_cell.outcome, timed_cell.pairs_wanted) == (outcome, pairs_wanted)
    assert (other.outcome, other.ratios) == ("pass", [])


def test_a_noisy_pass_says_what_it_could_have_seen():
    run = checked(1.0, 0.05, 6)
    assert "No speed but that of 1 cell, and no slowdown under 14%" in " ".join(
        scope.not_covered(run.manifest, run.verdict())
    )


def test_cells_that_were_not_timed_do_not_count_as_passing_beside_a_slowdown():
    (group,) = checked(1.2, 0.01, 6).verdict().groups
    assert group.condition == "The one timed cell fails."
