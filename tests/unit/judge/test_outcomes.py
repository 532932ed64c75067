from dataclasses import replace

import numpy as np
import pytest

from runner.errors import UsageError
from runner.judge import noise, tokens
from runner.judge.measures import MEASURES
from runner.judge.references import ReferenceKey
from runner.scheduler import pending, workloads
from runner.store.attempt import SCALAR, Check, Evidence, Trace
from tests.support.fake_evidence import Run, ended, healthy, scaled, without

NORMS = ("grad_norm", "measured_grad_norm", "gradients")
RIGHT = healthy(20)
QUARTER = scaled(healthy(21), 0.25, *NORMS)
NAN = scaled(healthy(22), np.nan, "loss")


def outcome(baseline, *candidate):
    return Run().set("baseline", baseline).set("candidate", *candidate).cell().outcome


@pytest.mark.parametrize(
    ("baseline", "candidate", "expected"),
    [
        (RIGHT, [healthy(30)], "pass"),
        (RIGHT, [QUARTER], "regression"),
        (RIGHT, [NAN], "regression"),
        (RIGHT, [ended("crash")], "regression"),
        (RIGHT, [ended("hang")], "regression"),
        (RIGHT, [ended("unsupported")], "regression"),
        (QUARTER, [ended("crash")], "regression"),
        (QUARTER, [NAN], "regression"),
        (QUARTER, [scaled(healthy(30), 0.3, *NORMS)], "regression"),
        (QUARTER, [scaled(healthy(30), 0.2, *NORMS)], "regression"),
        (QUARTER, [scaled(healthy(30), 0.25, *NORMS)], "preexisting"),
        (QUARTER, [scaled(healthy(30), 0.9, *NORMS)], "preexisting"),
        (QUARTER, [RIGHT], "fixed"),
        (NAN, [RIGHT], "fixed"),
        (ended("crash"), [RIGHT], "fixed"),
        (NAN, [NAN], "fail"),
        (NAN, [QUARTER], "fail"),
        (ended("crash"), [QUARTER], "fail"),
        (ended("unsupported"), [QUARTER], "fail"),
        (ended("unsupported"), [RIGHT], "pass"),
        (ended("unsupported"), [ended("unsupported")], "skipped"),
        (RIGHT, [QUARTER, RIGHT], "flaky"),
        (RIGHT, [ended("crash"), RIGHT], "flaky"),
        (RIGHT, [replace(QUARTER, status="lost"), RIGHT], "flaky"),
        (RIGHT, [ended("lost"), RIGHT], "pass"),
        (RIGHT, [], "incomplete"),
        (RIGHT, [ended("lost")], "incomplete"),
        (RIGHT, [replace(RIGHT, status="lost")], "incomplete"),
        (RIGHT, [ended("worker_fault")], "incomplete"),
        (ended("lost"), [RIGHT], "incomplete"),
        (ended("lost"), [QUARTER], "incomplete"),
        (ended("crash"), [ended("crash")], "incomplete"),
        (RIGHT, [without(RIGHT, "grad_norm")], "incomplete"),
        (RIGHT, [replace(RIGHT, checks={})], "incomplete"),
        (RIGHT, [replace(RIGHT, facts={"inputs": "other"})], "incomplete"),
        (without(RIGHT, "update"), [without(RIGHT, "update")], "incomplete"),
        (without(RIGHT, "grad_norm"), [without(RIGHT, "grad_norm")], "pass"),
    ],
)
def test_each_pair_of_standings_has_the_outcome_of_the_contract(baseline, candidate, expected):
    assert outcome(baseline, *candidate) == expected


def test_a_baseline_fault_does_not_hide_a_new_candidate_fault():
    both = scaled(scaled(healthy(30), 0.25, *NORMS), 0.0, "update", tensor="norm.weight")
    cell = Run().set("baseline", QUARTER).set("candidate", both).cell()
    assert cell.outcome == "regression"
    assert [(one.signal, one.shape, one.tensors) for one in cell.findings if one.blocks] == [
        ("update", "frozen", ["norm.weight"])
    ]


def test_a_large_early_baseline_fault_does_not_hide_a_small_late_one_on_the_same_signal():
    assert outcome(scaled(RIGHT, 3, "loss", steps=[1]), scaled(healthy(30), 1.01, "loss", steps=[9])) == "regression"


def test_a_step_or_tensor_that_only_the_baseline_has_is_not_agreement():
    for name, steps, tensors in [("lr.0", range(1, 12), SCALAR), ("gradients", [1], ["mlp.weight"])]:
        cut = replace(RIGHT, traces=RIGHT.traces | {name: RIGHT.traces[name].select(list(steps), tensors)})
        cell = Run().set("candidate", cut).cell()
        assert cell.outcome == "incomplete"
        assert cell.stacks["candidate"].missing == [name]


def test_references_that_disagree_are_a_regression_though_each_cell_matches_its_own():
    run = Run()
    run.set("candidate", scaled(healthy(), 1.01, "loss"), task=run.reference())
    cell = run.set("candidate", scaled(RIGHT, 1.01, "loss")).cell()
    assert cell.outcome == "regression"
    assert cell.lead.of_reference is True
    assert cell.lead.stack == "candidate"


@pytest.mark.parametrize(("stack", "repeat"), [("baseline", 0), ("candidate", 0), ("baseline", 2)])
def test_nothing_passes_without_every_reference_and_repeat(stack, repeat):
    run = Run()
    verdict = run.set(stack, ended("lost"), task=run.reference(repeat)).verdict()
    assert verdict.cells[0].outcome == "incomplete"
    assert verdict.qualified is None
    assert verdict.exit_status == 3


def test_repeats_that_disagree_wildly_give_no_verdict_and_not_a_wide_band():
    run = Run().set("candidate", QUARTER)
    assert run.set("baseline", healthy(2, noise=0.3), task=run.reference(2)).cell().outcome == "incomplete"


def test_a_stack_on_its_own_passes_or_fails():
    assert Run(stacks=["baseline"]).verdict().exit_status == 0
    verdict = Run(stacks=["baseline"]).set("baseline", QUARTER).verdict()
    assert verdict.cells[0].outcome == "fail"
    assert verdict.exit_status == 1


def test_a_run_in_which_every_cell_is_skipped_is_undecided():
    assert Run(stacks=["baseline"]).set("baseline", ended("unsupported")).verdict().exit_status == 3


def test_a_constant_factor_is_named():
    finding = Run().set("candidate", QUARTER).cell().lead
    assert finding.signal == "grad_norm"
    assert finding.step == 1
    assert finding.shape == "factor"
    assert finding.summary.startswith("Gradient norm is 0.25x the reference from step 1 (0.75, expected 3 +/- ")
    assert finding.summary.endswith("while the loss agrees. The factor equals 1/grad_accum.")
    assert Run().set("candidate", scaled(RIGHT, 2, *NORMS)).cell().lead.factor_names == ["world_size"]


def test_a_spike_that_heals_a_drift_and_nan_are_told_apart():
    drifting = RIGHT
    for step in range(5, 13):
        drifting = scaled(drifting, 1 + 1e-4 * (step - 4) ** 2, "loss", steps=[step])
    leads = [Run().set("candidate", one).cell().lead for one in (scaled(RIGHT, 8, "loss", steps=[1]), drifting, NAN)]
    assert [(lead.shape, lead.step) for lead in leads] == [("spike", 1), ("drift", 5), ("nan", 1)]
    assert "heals from step 2" in leads[0].summary


def test_a_wrong_world_size_and_a_broken_invariant_are_findings():
    alone = replace(RIGHT, traces=RIGHT.traces | {"world_size": Trace((1,), SCALAR, np.ones((1, 1, 1)))})
    untied = replace(RIGHT, checks=RIGHT.checks | {"tied": Check(12, ("lm_head.weight",))})
    assert [Run().set("candidate", one).cell().lead.signal for one in (alone, untied)] == ["world_size", "tied"]


def test_only_fp16_may_skip_updates_and_not_most_of_them():
    assert Run().set("candidate", scaled(RIGHT, 0, "applied", steps=[3])).cell().lead.signal == "applied"
    run = Run("matrix.precision=fp16", stacks=["baseline"])
    cell = run.set("baseline", scaled(RIGHT, 0, "applied", steps=range(1, 9))).cell()
    assert cell.outcome == "incomplete"
    assert "only 4 of 12 updates" in cell.reason


def test_a_band_set_by_hand_replaces_the_measured_one_for_that_signal_alone():
    run = Run().set("candidate", scaled(RIGHT, 1.005, "loss"))
    assert [run.cell(bands=bands).outcome for bands in ({}, {"loss": 0.01}, {"update": 0.01})] == [
        "regression",
        "pass",
        "regression",
    ]


def test_a_lossy_cell_gets_a_looser_rule_which_the_report_states():
    run = Run("matrix.quantize=weights")
    cell = run.set("candidate", scaled(RIGHT, 1.01, "loss", *NORMS)).cell()
    assert cell.outcome == "pass"
    assert "2% on loss" in cell.notes[0]
    assert run.set("candidate", QUARTER).cell().outcome == "regression"


def test_a_band_widens_as_the_repeats_drift_apart_and_stays_tight_before():
    steps = tuple(range(1, 201))
    flat = Trace(steps, SCALAR, np.ones((200, 1, 1)))
    drifting = replace(flat, values=1 + 1e-6 * np.exp(np.arange(200) / 20).reshape(-1, 1, 1))
    widths = noise.measure_bands(replace(RIGHT, traces={"loss": flat}), [replace(RIGHT, traces={"loss": drifting})])[
        "loss"
    ].size[:, 0]
    assert (np.diff(widths) >= 0).all()
    assert widths[0] < 1e-5
    assert widths[-1] > 0.1


def test_cells_that_fail_alike_are_grouped_under_the_simplest_condition():
    run = Run("matrix.zero_stage=0,1,2,3", "matrix.grad_accum=1,2,4", "matrix.nodes=1,2")
    for cell in run.plan.cells:
        if cell.axes["zero_stage"] == 2 and cell.axes["grad_accum"] > 1:
            run.set("candidate", QUARTER, task=cell.id)
    (group,) = run.verdict().groups
    assert group.condition == "All 4 cells with zero_stage=2 and grad_accum>1 fail. The other 20 pass."

    (order,) = pending.confirmations(run.manifest, run.evidence, run.verdict())
    assert order.stack == "candidate"
    assert order.task == "tiny-llama-z2-n1-fp32-ga2"
    assert order.cold is True
    run.set("candidate", QUARTER, replace(QUARTER, cold=True), task=order.task)
    assert pending.confirmations(run.manifest, run.evidence, run.verdict()) == []
    assert run.verdict().cell("candidate", order.task).confirmed


@pytest.mark.parametrize(("parameters", "kind"), [(135e6, "reference"), (24e9, "control")])
def test_a_control_cell_stands_in_where_the_model_is_too_large_for_one_process(parameters, kind):
    run = Run("+sweep=hpz")
    run.attempts.clear()
    run.set("baseline", replace(healthy(), facts={"memory_bytes": 80e9}), task="survey")
    evidence = replace(run.evidence, inputs={"inputs/weights.tiny-llama": {"parameters": parameters}})
    first = pending.measurements(run.manifest, evidence)[0]
    assert first.task == f"{kind}.tiny-llama-fp32-b16"
    assert ("tiny-llama-z3-n2-fp32" in first.note and "1,341 GiB" in first.note) == (kind == "control")


def test_a_stack_that_could_not_be_used_stops_this_command_and_is_tried_again_by_the_next():
    run = Run().set("baseline", ended("unusable", "no GPU."), task="survey")
    with pytest.raises(UsageError, match="The baseline stack cannot be used: no GPU"):
        pending.setup_tasks(run.manifest, run.evidence, earlier=Evidence({}))
    assert pending.setup_tasks(run.manifest, run.evidence, earlier=run.evidence)[0].task == "survey"


def resumed(attempt, factor=1.0):
    again = {f"resumed_{name}": attempt.traces[name] for name in ("loss", "update")}
    again = {name: one.select([step for step in one.steps if step > 6], one.tensors) for name, one in again.items()}
    return scaled(replace(attempt, traces=attempt.traces | again), factor, "resumed_loss", steps=range(8, 13))


def test_a_resume_is_held_to_the_same_stacks_unbroken_run():
    off_anyway = scaled(RIGHT, 1.1, "loss")
    run = Run("matrix.scenario=resume").set("baseline", resumed(off_anyway))
    assert run.set("candidate", resumed(off_anyway)).cell().outcome == "preexisting"
    cell = run.set("candidate", resumed(off_anyway, 1.2)).cell()
    assert cell.outcome == "regression"
    assert cell.lead.signal == "resume"
    assert cell.lead.step == 8


@pytest.mark.parametrize("scenario", ["eval_first", "resume", "export", "generate", "init", "two_models"])
def test_a_scenario_that_only_trained_has_shown_nothing(scenario):
    assert Run(f"matrix.scenario={scenario}").cell().outcome == "incomplete"


@pytest.mark.parametrize(("lead", "broken"), [(1e-9, ()), (0.5, ("(prompt 1, new token 1)",))])
def test_greedy_tokens_may_part_from_the_references_only_at_a_near_tie(lead, broken):
    def generated(first, second):
        values = np.array([[[first, lead], [second, 0.5]]], dtype=float)
        return replace(
            RIGHT, traces={"tokens": Trace((6,), ("prompt 1, new token 1", "prompt 1, new token 2"), values)}
        )

    reference, repeat = (replace(run, traces={"logits": run.traces["gradients"]}) for run in (RIGHT, healthy()))
    bands = noise.measure_bands(reference, [repeat])
    assert tokens.check(generated(7, 8), generated(9, 10), bands)["tokens"].broken == broken


@pytest.mark.parametrize(
    ("precision", "tensor", "factor", "outcome"),
    [
        ("bf16", "experts.1.w1.weight", 3, "pass"),
        ("bf16", "experts.1.w1.weight", float("nan"), "regression"),
        ("bf16", "embed.weight", 3, "regression"),
        ("fp32", "experts.1.w1.weight", 1.01, "regression"),
    ],
)
def test_only_in_half_precision_may_a_rerouted_token_change_one_experts_tensor(precision, tensor, factor, outcome):
    def with_an_expert(attempt):
        names = ("embed.weight", "experts.1.w1.weight", "norm.weight")
        traces = attempt.traces | {
            name: replace(attempt.traces[name], tensors=names) for name in ("gradients", "update")
        }
        return replace(attempt, traces=traces, facts=attempt.facts | {"precision": precision, "elements": {}})

    run = Run(f"matrix.precision={precision}")
    run.attempts = {key: [with_an_expert(one) for one in own] for key, own in run.attempts.items()}
    run.set("candidate", scaled(with_an_expert(healthy(11)), factor, "gradients", "update", tensor=tensor))
    assert run.cell().outcome == outcome


def test_a_renamed_tensor_does_not_inherit_the_experts_freedom():
    widths = np.full((1, 3), 0.5)
    tensors = ("embed.weight", "experts.0.w1.weight", "experts.1.w1.weight")
    band = noise.Band((1,), tensors, widths, widths, MEASURES["gradients"])
    size, direction = noise.allow_flips({"gradients": band}, {})["gradients"].at([1], ["mlp.gate.weight"])
    assert size.tolist() == [[0.5]]
    assert direction.tolist() == [[0.5]]


@pytest.mark.parametrize(("factor", "outcome"), [(1, "pass"), (1.01, "incomplete"), (2, "regression")])
def test_without_the_repeat_in_higher_precision_only_what_no_rounding_explains_blocks(factor, outcome):
    run = Run("matrix.precision=bf16")
    run.set("baseline", ended("crash", "CUDA out of memory"), task=run.reference(4))
    if factor > 1:
        run.set("baseline", scaled(healthy(10), 1.005, "grad_norm"))
    cell = run.set("candidate", scaled(healthy(11), factor, "grad_norm")).cell()
    assert cell.outcome == outcome
    assert ("higher precision failed (CUDA out of memory)" in cell.reason) == (outcome == "incomplete")


def test_the_repeat_in_higher_precision_takes_half_the_rows_and_a_kernel_that_has_fp32():
    plan = Run("matrix.precision=bf16", "matrix.attention=flash").plan
    specs = {
        kind: workloads.of(plan).reference("baseline", ReferenceKey(kind, plan.cells[0].reference_group), 4, "").spec
        for kind in ("reference", "control")
    }
    assert specs["reference"]["micro_batch"] == plan.cells[0].micro_batch // 2
    assert specs["control"]["precision"] == "fp32"
    assert specs["control"]["attention"] == "sdpa"


def test_a_deviation_is_given_as_a_percentage_with_its_limit():
    run = Run().set("candidate", scaled(healthy(23), 1.03, "loss"))
    assert ", off by 3% where the limit is 1%." in run.cell(bands={"loss": 0.01}).lead.summary
