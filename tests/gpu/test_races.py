"""Delayed streams show a race, and change nothing where there is none."""

import pytest

from tests.support.gpu_runs import on_gpus, with_fault

pytestmark = pytest.mark.gpu


def test_no_stage_of_the_default_stack_has_a_race(tmp_path):
    done = on_gpus(tmp_path / "run", "+sweep=overlap", "matrix.overlap_comm=true", "procs_per_node=2")
    assert list(done.outcomes.values()) == ["pass"] * 12, done.stdout
    assert "No race between" not in (done.out / "verdict.json").read_text()


def test_a_reduction_that_waits_for_nothing_is_caught(tmp_path):
    cell = ("matrix.zero_stage=2", "matrix.overlap_comm=true", "procs_per_node=2", "steps=6")
    done = on_gpus(tmp_path / "run", *cell, *with_fault("reduction_waits_for_no_other_stream"))
    assert done.cell(run_as="production")["outcome"] == "regression", done.stdout
