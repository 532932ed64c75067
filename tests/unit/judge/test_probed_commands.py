"""The judge's rules for what the probes record inside a user's command."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from runner.judge.probed.records import up_to
from runner.store.attempt import Check
from tests.support.fake_evidence import STEPS, ended, scaled
from tests.support.fake_probes import RAN, CommandRun, changed, curve, final_files, probed, saved_tensor, unprobed

DDP = {key: value for key, value in RAN.items() if key not in ("zero_stage", "offload", "hpz")} | {"engine": "DDP"}
OUTPUT = "{{output_dir}}"


def judged(candidate, *arguments):
    return CommandRun(*arguments).set("candidate", candidate).cell()


def other_batches_from(first_step, seed=7):
    return probed(seed, integer_input__input_ids=curve([step + 100 * (step >= first_step) for step in STEPS]))


def test_a_command_that_logs_nothing_qualifies_on_its_probes():
    cell = CommandRun().cell()
    assert cell.outcome == "pass"
    assert cell.ran == "DeepSpeed at ZeRO stage 3, in fp32, on 2 ranks"


def test_a_tenth_of_a_percent_in_the_gradients_is_put_down_to_the_arithmetic():
    cell = judged(changed(probed(7), scaled, 1.001, "gradients"))
    assert cell.outcome == "regression"
    assert cell.lead.factor == pytest.approx(1.001, abs=1e-5)
    assert "The batches are the same, so the arithmetic changed." in cell.lead.summary


def test_a_tensor_without_a_gradient_is_named_before_the_norm_that_it_lowers():
    faulty = changed(changed(probed(7), scaled, 0, "gradients", tensor="mlp.weight"), scaled, 0.9, "grad_norm")
    assert judged(faulty).lead.tensors == ["mlp.weight"]


def test_other_batches_explain_a_loss_that_leaves_with_them():
    cell = judged(changed(other_batches_from(5), scaled, 1.02, "loss", steps=STEPS[4:]))
    assert cell.lead.signal == "data"
    assert cell.lead.step == 5


def test_other_batches_do_not_explain_an_earlier_fault():
    assert judged(changed(other_batches_from(5), scaled, 1.02, "loss")).lead.signal == "loss"


def test_other_batches_with_the_same_results_are_only_noted():
    cell = judged(other_batches_from(1))
    assert cell.outcome == "pass"
    assert "Its input_ids differ from the baseline's, from step 1." in cell.notes


@pytest.mark.parametrize(
    ("repeat", "cause"),
    [
        (other_batches_from(1, seed=1), "get different first batches"),
        (changed(probed(1), scaled, 1.1, "weights"), "start from different weights"),
        (changed(probed(1), scaled, 1.01, "loss"), "have different first losses"),
    ],
)
def test_an_unseeded_job_is_undecided_with_the_cure(repeat, cause):
    run = CommandRun()
    cell = run.set("baseline", repeat, task=run.repeat()).cell()
    assert cell.outcome == "incomplete"
    assert f"{cause}; fix the job's seed" in cell.reason


def test_a_job_that_samples_its_data_is_still_held_tightly_before_its_repeats_part():
    run = CommandRun()
    run.set("baseline", changed(other_batches_from(6, seed=1), scaled, 2, "loss", steps=STEPS[5:]), task=run.repeat())
    assert run.set("candidate", changed(probed(7), scaled, 1.01, "loss")).cell().outcome == "regression"
    parted = run.set("candidate", changed(other_batches_from(5), scaled, 3, "loss", steps=STEPS[4:])).cell()
    assert parted.outcome == "incomplete"  # with no log, nothing covers the later steps
    assert not parted.findings


def test_a_loss_that_is_zero_by_design_may_be_a_rounding_error_from_it():
    run = CommandRun(make=functools.partial(probed, loss=curve(0.0)))
    assert run.set("candidate", probed(7, loss=curve(3e-8))).cell().outcome == "pass"
    assert run.set("candidate", probed(7, loss=curve(1e-3))).cell().outcome == "regression"


@pytest.mark.parametrize(
    ("precision", "distance", "outcome"),
    [
        ("bf16", 3e-5, "pass"),  # as measured between torch's AVX2 and plain kernels
        ("bf16", 1.5e-3, "regression"),  # every weight rounded once more
        ("fp16", 3e-5, "pass"),
        ("fp16", 2e-4, "regression"),
        ("fp32", 5e-6, "pass"),  # an orthogonal initialiser differs by 2e-6 between those kernels
        ("fp32", 3e-5, "regression"),
    ],
)
def test_a_few_weights_that_the_script_draws_may_round_the_other_way(precision, distance, outcome):
    make = functools.partial(probed, ran=RAN | {"precision": precision})
    candidate = changed(make(7), scaled, 1 + distance, "weights")
    assert CommandRun(make=make).set("candidate", candidate).cell().outcome == outcome


def test_without_repeats_the_bands_are_fixed():
    arguments = ("matrix.zero_stage=3", "command.repeats=0")
    assert judged(changed(probed(7), scaled, 1.0001, "gradients"), *arguments).outcome == "pass"
    assert judged(changed(probed(7), scaled, 1.01, "gradients"), *arguments).outcome == "regression"


def test_a_job_that_never_moves_does_not_qualify():
    cell = CommandRun(make=lambda seed: changed(probed(seed), scaled, 0, "update")).cell()
    assert cell.outcome == "incomplete"
    assert "compare runs that train" in cell.reason


def test_probes_that_fail_on_the_candidate_alone_leave_it_undecided():
    cell = judged(unprobed(probe_notes={"failed": "they do not fit this torch"}))
    assert cell.outcome == "incomplete"
    assert "they do not fit this torch" in cell.reason


def test_a_check_that_the_baseline_fails_too_is_the_jobs_design():
    def with_half_precision_state(seed):
        attempt = probed(seed)
        checks = attempt.probed.checks | {"state_precision": Check(12, ("mlp.weight",))}
        return replace(attempt, probed=replace(attempt.probed, checks=checks))

    assert CommandRun(make=with_half_precision_state).cell().outcome == "pass"
    assert judged(with_half_precision_state(7)).lead.measure == "state_precision"


@pytest.mark.parametrize(
    ("ran", "text"),
    [
        (DDP, "DeepSpeed is off: it ran DDP"),
        (RAN | {"zero_stage": 2}, "Its ZeRO stage changed"),
        (RAN | {"world_size": 1}, "Its world size changed"),
        (RAN | {"precision": "bf16"}, "Its precision changed"),
        (RAN | {"offload": ["optimizer"]}, "Its offload changed"),
    ],
)
def test_another_setup_blocks_though_the_results_agree(ran, text):
    cell = judged(probed(7, ran))
    assert cell.outcome == "regression"
    assert cell.lead.summary.startswith(text)


@pytest.mark.parametrize(
    ("ran", "arguments", "cause"),
    [
        (DDP, (), "the cell's engine is DeepSpeed"),
        (RAN, ("matrix.zero_stage=2",), "the cell's ZeRO stage is 2"),
        (RAN, ("matrix.zero_stage=3", "matrix.nodes=2"), "the cell's world size is 4"),
        (RAN, ("matrix.zero_stage=3", "matrix.precision=bf16"), "the cell's precision is bf16"),
    ],
)
def test_a_cell_whose_setting_both_stacks_ignore_is_undecided(ran, arguments, cause):
    cell = CommandRun(*arguments, make=functools.partial(probed, ran=ran)).cell()
    assert cell.outcome == "incomplete"
    assert cause in cell.reason


def test_a_candidate_that_now_honours_the_config_is_no_regression():
    run = CommandRun(make=functools.partial(probed, ran=RAN | {"zero_stage": 2}))
    assert run.set("candidate", probed(7)).cell().outcome == "incomplete"


@pytest.mark.parametrize(
    ("tensors", "fault"),
    [
        ({}, "they are missing"),
        (final_files() | {"mlp.weight": saved_tensor(99, shape=[0])}, "they are empty"),
        (final_files() | {"mlp.weight": saved_tensor(99)}, "they are not the weights that it trained"),
        (final_files() | {"mlp.weight": saved_tensor(0)}, "they are not the weights that it trained"),
        (final_files() | {"mlp.weight": saved_tensor(1, bits=7)}, "a lower precision"),
        ({f"_orig_mod.{name}": tensor for name, tensor in final_files().items()}, "they have other names"),
    ],
)
def test_wrongly_saved_weights_block(tensors, fault):
    cell = judged(probed(7, saved={OUTPUT: tensors}))
    assert cell.outcome == "regression"
    assert cell.lead.signal == "export"
    assert fault in cell.lead.summary


def test_saving_nothing_blocks():
    assert "It saves no weights in {{output_dir}}" in judged(probed(7, saved={})).lead.summary


def test_a_buffer_a_tied_copy_and_a_dated_folder_may_change():
    old = final_files() | {"rotary.inv_freq": saved_tensor(50), "head.weight": saved_tensor(0)}
    run = CommandRun(make=functools.partial(probed, saved={"/runs/monday": old}))
    assert run.set("candidate", probed(7, saved={"/runs/tuesday": final_files()})).cell().outcome == "pass"


@pytest.mark.parametrize(("value", "outcome"), [(1.00001, "pass"), (1.1, "regression"), (np.nan, "regression")])
def test_an_earlier_checkpoint_is_held_to_the_baselines(value, outcome):
    def with_a_checkpoint(seed, value=1.0):
        return probed(seed, saved={f"{OUTPUT}/checkpoint-6": {"mlp.weight": saved_tensor(60 + seed, value=value)}})

    assert CommandRun(make=with_a_checkpoint).set("candidate", with_a_checkpoint(7, value)).cell().outcome == outcome


@pytest.mark.parametrize(
    ("costly", "measure"),
    [
        (probed(7, step_time=curve(0.24)), "step_time"),
        (probed(7, peak_private_bytes=curve(8e8, [12])), "peak_private_bytes"),
        (probed(7, seconds=60), "command_seconds"),
    ],
)
def test_a_gross_cost_blocks_once_the_stacks_have_run_three_times_in_turn(costly, measure):
    run = CommandRun()
    runs = {"baseline": [probed()], "candidate": [costly]}
    for side in ("candidate", "baseline", "candidate", "baseline"):
        cell = run.set("baseline", *runs["baseline"]).set("candidate", *runs["candidate"]).cell()
        assert cell.outcome == "incomplete"
        assert cell.reruns_wanted == [side]
        runs[side].append(runs[side][0])
    cell = run.set("baseline", *runs["baseline"]).cell()
    assert cell.outcome == "regression"
    assert cell.lead.measure == measure


def test_load_that_slows_the_baselines_second_run_too_or_has_passed_raises_no_alarm():
    slow = functools.partial(probed, step_time=curve(0.24))
    assert CommandRun().set("candidate", slow(7), slow(7)).set("baseline", probed(), slow()).cell().outcome == "pass"
    assert CommandRun().set("candidate", slow(7), probed(7)).cell().outcome == "pass"


def test_a_resume_that_takes_no_step_is_undecided():
    cell = CommandRun("matrix.zero_stage=3", "command.resume=train {{resume_step}}").cell()
    assert cell.outcome == "incomplete"
    assert "command.resume took no step" in cell.reason


def test_further_runs_that_crash_count_towards_the_three():
    run = CommandRun().set("candidate", probed(7, seconds=60), *[ended("crash")] * 2).set("baseline", *[probed()] * 3)
    assert run.cell().outcome == "flaky"
    assert run.cell().reruns_wanted == []


def test_fewer_steps_block_only_where_the_baselines_repeats_agree_on_theirs():
    run = CommandRun().set("candidate", changed(probed(7), up_to, 8))
    assert run.cell().lead.summary == "It took 8 optimizer steps, where the baseline took 12."
    assert run.set("baseline", changed(probed(1), up_to, 8), task=run.repeat()).cell().outcome == "incomplete"


def test_a_second_training_that_nothing_shows_is_undecided():
    def trains_twice(seed):
        attempt = probed(seed)
        return replace(attempt, facts=attempt.facts | {"probe_notes": {"trains_on": True}})

    cell = CommandRun(make=trains_twice).cell()
    assert cell.outcome == "incomplete"
    assert "its probes follow only its first training" in cell.reason
