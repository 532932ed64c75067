"""Passing wobble is told from lasting change, with noise that is taken from the curves."""

import numpy as np
import pytest

from tests.support.logs import between, judged, series_of, times, training

LONG = 3000
PARTED = 0.002
BASELINE = training(LONG, seed=1, parting=PARTED)
HEALTHY = training(LONG, seed=2, parting=PARTED)


def from_step(first, factor):
    return lambda step: np.where(step >= first, factor, 1)


def at_steps(steps, factor):
    return lambda step: np.where(np.isin(step, steps), factor, 1)


def with_evaluations(run, **factors):
    """Every 500 steps, on each named set."""
    sets = {
        name: np.where(run["step"] % 500 == 0, factor * (2 + 8 * run["step"] ** -0.4), None)
        for name, factor in factors.items()
    }
    return run | sets


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("steps", "interval"), [(100, 1), (LONG, 1), (LONG, 50)])
def test_runs_that_have_only_parted_pass(seed, steps, interval):
    first, second = (training(steps, seed + offset, PARTED, interval=interval) for offset in (0, 100))
    assert judged(first, second).outcome == "pass"


@pytest.mark.parametrize(
    "wobble",
    [at_steps([700], 1.5), at_steps([700, 1900], 1.2), at_steps(range(1000, 1400), 1.03)],
    ids=["one spike", "two spikes", "a stretch"],
)
def test_a_difference_that_passes_is_no_finding(wobble):
    assert judged(BASELINE, times(HEALTHY, "loss", wobble)).outcome == "pass"


@pytest.mark.parametrize(
    ("measure", "change", "shape", "step"),
    [
        ("loss", 1.002, "factor", 1),
        ("loss", 0.998, "factor", 1),
        ("loss", from_step(200, 1.015), "offset", 200),
        ("loss", from_step(2000, 0.98), "offset", 2000),
        ("loss", lambda step: 1 + 0.04 * ((step - 1000) / 2000).clip(min=0), "drift", 1200),
        ("loss", at_steps(range(1000, 1400), 1.3), "offset", 1000),
        ("loss", from_step(LONG - 3, 3), "offset", LONG - 3),
        ("loss", at_steps(range(300, LONG, 400), 1.3), "spike", 300),
        ("loss", at_steps(range(1500, 1530), 4), "offset", 1500),
        ("loss", at_steps(range(1500, 1530, 2), 3), "offset", 1500),
        ("loss", at_steps([LONG], 1000), "offset", LONG),
        ("grad_norm", 1.01, "factor", 1),
        ("grad_norm", from_step(1500, 0.5), "offset", 1500),
        ("grad_norm", at_steps(range(300, LONG, 400), 20), "spike", 300),
        ("grad_norm", at_steps(range(12, LONG, 4), 20), "spike", 12),
        ("grad_norm", at_steps(range(12, LONG, 2), 20), "spike", 12),
    ],
)
def test_a_change_is_found_with_its_shape_and_where_the_runs_part(measure, change, shape, step):
    cell = judged(BASELINE, times(HEALTHY, measure, change))
    assert cell.outcome == "regression"
    assert cell.lead.measure == measure
    assert cell.lead.shape == shape
    assert cell.lead.step == pytest.approx(step, rel=0.2 if shape == "drift" else 0.02)


def test_spikes_that_both_runs_have_at_other_steps_pass():
    first = times(BASELINE, "grad_norm", at_steps(range(300, LONG, 500), 30))
    second = times(HEALTHY, "grad_norm", at_steps(range(410, LONG, 300), 30))
    assert judged(first, second).outcome == "pass"


@pytest.mark.parametrize("parting", [0, 0.0002, PARTED, 0.02])
@pytest.mark.parametrize("measure", ["loss", "grad_norm"])
def test_a_pass_would_have_seen_the_change_that_it_states_and_not_a_much_smaller_one(parting, measure):
    first, second = training(LONG, 1, parting), training(LONG, 2, parting)
    visible = series_of(judged(first, second), measure).smallest_visible
    for factor in (1 + 1.1 * visible, 1 / (1 + 1.1 * visible)):
        assert judged(first, times(second, measure, from_step(LONG // 2, factor))).outcome == "regression"
    assert judged(first, times(second, measure, from_step(LONG // 2, 1 + visible / 10))).outcome == "pass"


def test_every_evaluation_set_is_judged():
    baseline = with_evaluations(BASELINE, eval_wiki_loss=1, eval_code_loss=1)
    assert judged(baseline, with_evaluations(HEALTHY, eval_wiki_loss=1.003, eval_code_loss=0.997)).outcome == "pass"
    cell = judged(baseline, with_evaluations(HEALTHY, eval_wiki_loss=1, eval_code_loss=1.03))
    assert [finding.measure for finding in cell.findings] == ["eval_loss.code"]
    assert cell.lead.summary.startswith("Evaluation loss on code is 3% above the baseline from step 500")
    assert "eval_loss.code" in judged(baseline, with_evaluations(HEALTHY, eval_wiki_loss=1)).reason


@pytest.mark.parametrize("measure", ["loss", "grad_norm", "eval_loss"])
def test_a_nan_is_found_on_any_curve(measure):
    run = training(100) | {"eval_loss": training(100)["loss"]}
    cell = judged(run, times(run, measure, at_steps([60], np.nan)))
    assert cell.outcome == "regression"
    assert (cell.lead.measure, cell.lead.step, cell.lead.shape) == (measure, 60, "nan")


@pytest.mark.parametrize(
    ("precision", "usual", "overflows", "outcome"),
    [
        ("fp16", [], [60], "pass"),
        ("unknown", [1, 2], [1, 2, 60], "pass"),
        ("bf16", [1, 2], [1, 2, 60], "regression"),
        ("fp16", [1, 2], range(1, 100, 5), "regression"),
    ],
)
def test_a_few_overflows_are_skipped_steps_in_fp16(precision, usual, overflows, outcome):
    first, second = (times(training(100), "grad_norm", at_steps(steps, np.inf)) for steps in (usual, overflows))
    assert judged(first, second, precision=precision).outcome == outcome


@pytest.mark.parametrize("steps", [12, 100, LONG])
@pytest.mark.parametrize("data", range(1, 6))
def test_runs_on_other_batches_are_said_to_start_differently_and_raise_no_alarm(steps, data):
    cell = judged(training(steps), training(steps, data=data))
    assert cell.outcome == ("pass" if steps == LONG else "incomplete")
    assert any(note.startswith("The runs start differently") for note in cell.notes)


def test_a_lasting_change_still_shows_between_runs_that_start_differently():
    cell = judged(training(LONG), times(training(LONG, data=1), "loss", from_step(200, 1.02)))
    assert cell.outcome == "regression"


def test_repeats_with_other_seeds_measure_the_noise_of_another_seed_and_of_no_other_run():
    repeats = [times(training(300, data=data), "loss", factor) for data, factor in ((2, 1.01), (3, 0.99))]
    other_seed = times(training(300, data=1), "loss", 1.02)
    assert judged(training(300), other_seed).outcome == "regression"
    assert judged(training(300), other_seed, repeats).outcome == "pass"
    assert judged(training(300), times(training(300), "loss", from_step(150, 1.01)), repeats).outcome == "regression"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda run: times(run, "loss", lambda step: 1.05**step), "both runs diverge"),
        (lambda run: times(run, "loss", from_step(150, 3)), "both runs diverge"),
        (lambda run: times(run, "loss", from_step(150, np.nan)), "both runs diverge"),
        (lambda run: times(run, "loss", from_step(195, 100)), "both runs diverge"),
        (lambda run: times(run, "loss", lambda step: (step - 1.0) ** 2), "both runs diverge"),
        (lambda run: run | {"loss": 10.8 + np.random.default_rng(0).normal(0, 0.02, 200)}, "both runs never move"),
        (lambda run: run | {"loss": np.where(run["step"] == 1, 0.7, 0.6931)}, "both runs never move"),
        (lambda run: run | {"loss": np.full(200, 11.93)}, "both runs never move"),
        (lambda run: times(times(run, "grad_norm", 0), "loss", lambda step: 1 / (2 + 8 * step**-0.4)), "never move"),
    ],
)
def test_runs_that_both_fail_to_train_are_undecided_and_one_alone_blocks(change, cause):
    broken = change(training(200))
    cell = judged(broken, broken)
    assert cell.outcome == "incomplete"
    assert cause in cell.reason
    assert judged(training(200), broken).outcome == "regression"


def test_a_loss_that_passes_through_zero_is_judged_by_its_size():
    run = training(300) | {"loss": np.random.default_rng(0).normal(0, 0.01, 300)}
    assert judged(run, run | {"loss": run["loss"] + np.random.default_rng(1).normal(0, 1e-6, 300)}).outcome == "pass"
    assert judged(run, run | {"loss": run["loss"] + 0.01}).outcome == "regression"


def test_a_loss_that_is_computed_in_bf16_may_differ_in_its_last_place():
    def in_bf16(run):
        fraction, exponent = np.frexp(run["loss"])
        return run | {"loss": np.ldexp(np.round(fraction * 256) / 256, exponent)}

    first, second = in_bf16(training(50)), in_bf16(times(training(50), "loss", 1.0008))
    assert np.abs(first["loss"] / second["loss"] - 1).max() > 0.005
    assert judged(first, second).outcome == "pass"


def test_a_band_set_by_hand_replaces_that_on_a_lasting_change():
    biased = times(times(HEALTHY, "loss", from_step(200, 1.015)), "loss", at_steps([700], 1.5))
    assert judged(BASELINE, biased, bands={"loss": 0.03}).outcome == "pass"
    assert judged(training(50), times(training(50), "loss", 1.0005), bands={"loss": 0.0002}).outcome == "regression"


@pytest.mark.parametrize(
    ("baseline", "candidate", "outcome"),
    [
        (between(BASELINE, 1, 1500), HEALTHY, "pass"),
        (between(BASELINE, 1, 1500), times(HEALTHY, "loss", from_step(2000, 1.5)), "incomplete"),
        (between(BASELINE, 1, 1500), times(HEALTHY, "loss", from_step(2000, np.nan)), "regression"),
        (between(BASELINE, 1, 1500), times(HEALTHY, "loss", from_step(LONG - 5, 100)), "incomplete"),
        (between(BASELINE, 1, 200), HEALTHY, "incomplete"),
        (BASELINE, between(HEALTHY, 1, 2900), "incomplete"),
        (BASELINE, between(HEALTHY, LONG - 3, LONG), "incomplete"),
        (
            BASELINE,
            times(HEALTHY, "loss", 1) | {"loss": np.where(HEALTHY["step"] // 500 == 2, None, HEALTHY["loss"])},
            "incomplete",
        ),
    ],
    ids=[
        "goes on",
        "goes on and rises",
        "goes on to NaN",
        "ends in a blow-up",
        "short baseline",
        "stops",
        "only its end",
        "a hole",
    ],
)
def test_logs_of_different_lengths(baseline, candidate, outcome):
    assert judged(baseline, candidate).outcome == outcome


def test_a_series_that_another_tool_does_not_log_is_listed_and_one_that_the_same_tool_lost_is_undecided():
    run = training(30)
    plain = "".join(f"step {step} loss {loss}\n" for step, loss in zip(run["step"], run["loss"], strict=True))
    cell = judged(run, ("train.log", plain))
    assert cell.outcome == "pass"
    assert cell.unjudged_series == ["grad_norm"]
    assert judged(run, {"step": run["step"], "loss": run["loss"]}).outcome == "incomplete"


def schedule(step):
    return 3e-4 * np.minimum(step / 20, (220 - step) / 200)


@pytest.mark.parametrize("interval", [1, 10])
@pytest.mark.parametrize(
    ("rate", "outcome"),
    [
        (lambda step: np.array([float(f"{rate:.2e}") for rate in schedule(step)]), "pass"),
        (lambda step: schedule(step - 1), "pass"),
        (lambda step: 1.03 * schedule(step), "regression"),
        (lambda step: schedule(step + 5), "regression"),
        (lambda step: schedule(np.minimum(step, 150)), "regression"),
    ],
    ids=["three digits", "logged a step earlier", "3% higher", "five steps ahead", "stops decaying"],
)
def test_the_learning_rate_must_be_the_same(interval, rate, outcome):
    run = training(200, interval=interval)
    cell = judged(run | {"lr": schedule(run["step"])}, run | {"lr": rate(run["step"])})
    assert cell.outcome == outcome
    assert {finding.signal for finding in cell.findings} <= {"lr"}


def test_one_missing_loss_is_undecided_where_it_may_have_been_a_nan():
    run = training(300)
    assert judged(run, run | {"loss": np.where(run["step"] == 77, None, run["loss"])}).outcome == "incomplete"
    lines = [f"step {step} loss {loss}\n" for step, loss in zip(run["step"], run["loss"], strict=True)]
    assert judged(("a.log", "".join(lines)), ("b.log", "".join(lines[:76] + lines[77:]))).outcome == "pass"


def test_what_is_stated_of_a_loss_near_zero_is_relative_to_that_loss():
    run = training(1000) | {"loss": 0.002 + 2.5 * np.exp(-np.arange(1000) / 30)}
    visible = series_of(judged(run, run), "loss").smallest_visible
    cell = judged(run, times(run, "loss", from_step(500, 1 + 1.1 * visible)))
    assert cell.outcome == "regression"
    assert series_of(cell, "loss").difference == pytest.approx(1.1 * visible, rel=0.05)


def test_an_evaluation_that_is_nan_on_the_baseline_is_undecided():
    run = training(50) | {"eval_loss": np.where(np.arange(1, 51) == 50, np.nan, None)}
    assert "no finite eval_loss at step 50" in judged(run, run).reason


def test_dpo_runs_start_differently_though_both_begin_at_ln_2():
    first, second = (training(50, data=data) for data in (0, 1))
    first, second = (run | {"loss": np.where(run["step"] <= 2, 0.6931, run["loss"] / 12)} for run in (first, second))
    assert "start differently" in judged(first, second).reason


def test_a_loss_that_is_zero_by_design_is_judged_by_its_gradient_norm():
    run = training(50) | {"loss": np.zeros(50)}
    assert judged(run, run).outcome == "pass"
    assert judged(run, times(run, "grad_norm", 2)).outcome == "regression"


def test_a_learning_rate_that_is_printed_as_zero_is_not_judged():
    run = training(50) | {"lr": np.zeros(50)}
    assert judged(run, run).unjudged_series == ["lr"]


def test_a_gradient_norm_that_scatters_beside_an_identical_loss_is_no_noise():
    run = training(12)
    assert (
        judged(
            run, run | {"grad_norm": (2 * run["grad_norm"] / run["grad_norm"][0]) ** 2 * run["grad_norm"][0] / 4}
        ).outcome
        == "regression"
    )


@pytest.mark.parametrize(("earlier", "outcome"), [(0, "regression"), (0.004, "pass")])
def test_an_early_jump_is_noise_only_in_runs_that_scattered_before_it(earlier, outcome):
    noise = np.array([0, 0.1, -0.5, 1, -1, 0.5, -1, 0, 0, 0, 0, 0]) * earlier
    jumps = np.array([0, 0, 0, 0, 0, 0, 0, 0.012, -0.008, 0.006, -0.009, 0.004])
    assert judged(training(12), times(training(12), "loss", 1 + noise + jumps)).outcome == outcome


def test_a_schedule_that_is_a_step_ahead_blocks_where_it_moves_the_loss():
    run = training(50)
    moved = times(run, "loss", 1 + np.resize([0, 0.003, -0.006, 0.007, -0.004], 50))
    assert judged(run, moved).outcome == "pass"
    assert judged(run | {"lr": schedule(run["step"])}, moved | {"lr": schedule(run["step"] + 1)}).lead.signal == "lr"


@pytest.mark.parametrize("seed", range(5))
def test_a_small_offset_that_varies_with_the_batch_is_found(seed):
    factors = 1 + 0.0024 * np.random.default_rng(seed).uniform(0.5, 1.5, 50)
    cell = judged(training(50), times(training(50), "loss", factors))
    assert cell.outcome == "regression"
    assert cell.lead.step == 1


def test_a_series_that_another_tool_logs_must_be_whole():
    run = training(30)
    lines = [f"{step},{loss},{'' if step > 20 else norm}" for step, loss, norm in zip(*run.values(), strict=True)]
    cell = judged(run, ("metrics.csv", "\n".join(["step,loss,grad_norm", *lines])))
    assert cell.outcome == "incomplete"
    assert "grad_norm" in cell.reason


def test_a_baseline_that_has_only_the_last_steps_is_undecided():
    assert "begins only at step 2997" in judged(between(BASELINE, LONG - 3, LONG), HEALTHY).reason


def test_steps_that_the_baseline_lacks_are_noted():
    run = training(300)
    cell = judged(run | {"loss": np.where(run["step"] // 10 == 7, None, run["loss"])}, run)
    assert "The baseline lacks 10 steps of the other log, which are not judged." in cell.notes
