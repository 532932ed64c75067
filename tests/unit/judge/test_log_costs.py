"""The speed and the memory that two runs have logged."""

import json

import numpy as np
import pytest

from tests.support.logs import judged, series_of, training

RUN = training(100)
STEP = RUN["step"]


def noisy(seed, size=1.0):
    return size * np.exp(np.random.default_rng(seed).normal(0, 0.03, len(STEP)))


@pytest.mark.parametrize(
    ("name", "factor", "signal"),
    [
        ("step_time", 1.3, "step_time"),
        ("tokens_per_second", 0.75, "step_time"),
        ("train/samples_per_second", 0.75, "step_time"),
        ("peak_memory_gb", 1.2, "memory"),
    ],
)
def test_a_higher_cost_blocks_unless_its_band_is_raised_and_a_lower_one_passes(name, factor, signal):
    usual, dearer = RUN | {name: noisy(0)}, RUN | {name: noisy(1, factor)}
    cell = judged(usual, dearer)
    assert cell.outcome == "regression"
    assert cell.lead.signal == signal
    assert cell.lead.observed / cell.lead.expected == pytest.approx(factor, rel=0.03)
    assert judged(usual, dearer, bands={signal: 0.5}).outcome == "pass"
    assert judged(dearer, usual).series[-1].answer == "better"


def test_a_band_can_be_lowered():
    usual, slower = RUN | {"step_time": noisy(0)}, RUN | {"step_time": noisy(1, 1.1)}
    assert judged(usual, slower).outcome == "pass"
    assert judged(usual, slower, bands={"step_time": 0.05}).outcome == "regression"


@pytest.mark.parametrize(
    ("slow_steps", "usual_pause", "evaluates"),
    [(STEP <= 15, 1, False), (STEP % 25 == 0, 1, False), (STEP % 4 == 0, 3, False), (STEP % 4 == 1, 1, True)],
    ids=["warm-up", "rare checkpoints", "frequent checkpoints", "after each evaluation"],
)
def test_steps_that_do_more_than_train_are_left_out(slow_steps, usual_pause, evaluates):
    run = RUN | ({"eval_loss": np.where(STEP % 4 == 0, RUN["loss"], None)} if evaluates else {})
    usual = run | {"step_time": noisy(0) * np.where(slow_steps, usual_pause, 1)}
    cell = judged(usual, run | {"step_time": noisy(1) * np.where(slow_steps, 30, 1)})
    assert cell.outcome == "pass"
    assert abs(series_of(cell, "logged_step_time").difference) < 0.02


@pytest.mark.parametrize("slow_steps", [STEP > 60, STEP % 3 == 0], ids=["late", "every third step"])
def test_a_slowdown_of_only_some_steps_counts(slow_steps):
    slower = RUN | {"step_time": noisy(1) * np.where(slow_steps, 4, 1)}
    assert judged(RUN | {"step_time": noisy(0)}, slower).outcome == "regression"


def test_a_leak_counts():
    leaking = RUN | {"peak_memory": 10 + STEP / 50}
    assert judged(RUN | {"peak_memory": np.full(100, 10.0)}, leaking).lead.signal == "memory"


def test_a_candidate_that_is_no_slower_than_a_repeat_passes():
    usual, slower = RUN | {"step_time": noisy(0)}, RUN | {"step_time": noisy(1, 1.3)}
    assert judged(usual, slower, [RUN | {"step_time": noisy(2, 1.2)}]).outcome == "pass"


def test_units_are_converted_and_series_of_unknown_units_are_only_listed():
    in_ms = RUN | {"step_time_ms": noisy(1, 1000)}
    assert series_of(judged(RUN | {"iter time (s)": noisy(0)}, in_ms), "logged_step_time").answer == "no worse"
    cell = judged(RUN | {"step_time": noisy(0)}, in_ms)
    assert cell.outcome == "pass"
    assert cell.unjudged_series == ["step_time_ms", "step_time"]


@pytest.mark.parametrize(
    ("usual", "seconds", "outcome"), [(5, 50, "pass"), (600, 700, "pass"), (600, 900, "regression")]
)
def test_trainers_time_for_the_whole_run_is_judged_beyond_what_a_start_up_takes(usual, seconds, outcome):
    def state(run_time):
        history = [{"step": step, "loss": 2 + 1 / step} for step in range(1, 9)]
        summary = {"step": 8, "train_runtime": run_time, "train_samples_per_second": 64 / run_time, "train_loss": 2.3}
        return "trainer_state.json", json.dumps({"log_history": [*history, summary]})

    assert judged(state(usual), state(seconds)).outcome == outcome


def test_stalls_that_are_left_out_as_checkpoints_are_noted():
    cell = judged(RUN | {"step_time": noisy(0)}, RUN | {"step_time": noisy(1) * np.where(STEP % 12 == 0, 10, 1)})
    assert any("much slower than the baseline's" in note for note in cell.notes)
