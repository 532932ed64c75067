"""Verdicts on time, memory and collectives, from made-up evidence."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from runner.judge import ratios
from runner.judge.known_issues import KnownIssue
from runner.judge.timed_runs import PROFILED
from runner.plan import flops, request
from runner.report import costs
from runner.scheduler import packing, timing
from runner.worker import network
from tests.support.fake_costs import MIB, RANK_FACTS, clocked, costing, noisy, timed
from tests.support.fake_evidence import Run, ended, healthy, scaled


def both(theirs, ours):
    return Run("matrix.nodes=2").set("baseline", theirs).set("candidate", ours).cell()


@pytest.mark.parametrize(
    ("ours", "signal", "words"),
    [
        (costing(calls=115), "collectives", "115 collective calls a step, where the baseline makes 60"),
        (costing(sent=2 * MIB), "collectives", "carry 2 MiB a step, where the baseline's carry 1 MiB"),
        (costing(growth=[65536] * 12), "memory", "host memory grows by 64 KiB at each step"),
        (
            costing(transport="Socket"),
            "transport",
            "falls back to sockets between the nodes, where the baseline uses IB",
        ),
    ],
)
def test_a_cost_that_needs_no_clock_is_a_regression_in_any_sweep(ours, signal, words):
    cell = both(costing(), ours)
    assert cell.outcome == "regression"
    assert cell.lead.signal == signal
    assert words in cell.lead.summary
    assert both(ours, costing()).outcome == "pass"


def test_a_few_more_calls_and_a_cache_that_fills_once_are_no_regression():
    assert (
        both(costing(calls=3), costing(calls=6, growth=[0, 0, 0, 50 * MIB, 0, 0, MIB, 0, 0, 0, 0, 0])).outcome == "pass"
    )


def test_a_fix_may_cost_more_and_a_count_that_only_the_baseline_has_is_no_pass():
    assert both(costing(attempt=scaled(healthy(), 0.25, "grad_norm")), costing(calls=200)).outcome == "fixed"
    assert both(costing(), healthy(20)).outcome == "incomplete"


def test_a_fix_excuses_no_leak_and_what_the_baseline_could_not_count_is_said():
    wrong = costing(attempt=scaled(healthy(), 0.25, "grad_norm"))
    assert both(wrong, costing(growth=[MIB] * 12)).outcome == "regression"
    cell = both(replace(healthy(20), rank_facts=(RANK_FACTS,)), costing(growth=[9 * MIB] * 12))
    assert cell.lead.signal == "memory"
    assert "Collectives were not compared" in " ".join(cell.notes)
    assert both(costing(), costing(transport=None)).outcome == "incomplete"


def test_untimed_speeds_from_different_hardware_say_so():
    assert "from different hardware: A100, then H100" in " ".join(both(costing(), costing(hardware="H100")).notes)


@pytest.mark.parametrize(
    ("factor", "noise", "outcome", "answer"),
    [(1.10, 0.01, "regression", "worse"), (1.03, 0.001, "pass", "no worse"), (0.8, 0.01, "pass", "better")],
)
def test_a_slowdown_must_be_significant_and_above_the_threshold(factor, noise, outcome, answer):
    cell = timed(noisy(factor, noise, 6)).cell()
    assert cell.outcome == outcome
    assert cell.ratios[0].answer == answer
    assert cell.pairs_wanted == 0
    assert cell.ratios[0].low < factor < cell.ratios[0].high


def test_the_threshold_is_a_band():
    assert timed(noisy(1.03, 0.001, 6)).cell(bands={"step_time": 0.02}).outcome == "regression"


def test_noise_asks_for_more_pairs_until_the_budget_ends_and_is_then_an_answer_that_no_waiver_hides():
    assert timed(noisy(1.0, 0.2, 6)).cell().pairs_wanted == 24
    run = timed(noisy(1.0, 0.06, 6))
    assert [(one.stack, one.pair) for one in timing.pending(run.manifest, run.evidence, run.verdict())] == [
        (stack, number) for number in (PROFILED, *range(7, 13)) for stack in ("baseline", "candidate")
    ]
    run = timed(noisy(1.0, 0.2, 24))
    cell = run.cell()
    assert cell.outcome == "incomplete"
    assert cell.pairs_wanted == 0
    assert run.verdict().qualified is None
    assert f"could show a change of {cell.ratios[0].high - 1:.0%} or more" in cell.reason
    run.set("baseline", costing()).set("candidate", costing(calls=200))
    assert run.cell(waivers=[KnownIssue(title="known", symptom={"signal": "collectives"})]).outcome == "incomplete"


def test_a_stall_that_the_median_misses_and_a_higher_peak_are_caught():
    stalls = timed([(clocked(0.1), clocked([0.1, 0.1, 0.1, 0.1, 0.2] * 4))] * 6).cell()
    assert stalls.outcome == "regression"
    assert stalls.lead.summary[:27] == "The mean step time is 1.20x"
    assert timed([(clocked(0.1), clocked(0.1, peak=1200 * MIB))] * 6).cell().lead.signal == "memory"


@pytest.mark.parametrize("apart", [{"job": "jobs/2"}, {"machine": "m2"}, {"hardware": "H100"}])
def test_runs_on_other_nodes_make_no_pair_and_both_are_run_again(apart):
    run = timed([*noisy(1.0, 0.001, 5), (clocked(0.1), clocked(0.5, **apart))])
    assert run.cell().outcome == "incomplete"
    assert run.cell().ratios == []
    again = timing.pending(run.manifest, run.evidence, run.verdict())
    assert [(one.stack, one.pair) for one in again if one.pair != PROFILED] == [("baseline", 6), ("candidate", 6)]


def test_timing_that_was_asked_for_never_passes_unmeasured_and_a_crash_in_it_blocks():
    assert timed([]).cell().outcome == "incomplete"
    assert timed([(clocked(0.1), ended("crash"))]).cell().outcome == "regression"
    assert timed([(ended("crash"), clocked(0.1))] * 6).cell().outcome == "incomplete"
    assert timed([(ended("crash"), clocked(0.1)), *noisy(1.2, 0.001, 6)]).cell().outcome == "regression"


def test_the_interval_is_students_where_nothing_is_trimmed_and_widens_with_the_cells():
    after = [1.02, 1.05, 0.99, 1.08, 1.01, 1.03]
    expected = np.exp(stats.ttest_1samp(np.log(after), 0).confidence_interval(1 - 0.002 / 10))
    assert ratios.interval(after, 10)[1:] == pytest.approx(expected)


def test_heavy_tailed_noise_alarms_in_under_one_trial_of_a_hundred_over_all_looks():
    logs = 0.1 * np.random.default_rng(0).standard_t(3, (1000, 24))
    alarms = sum(
        any(ratios.answer(*ratios.interval(np.exp(row[:look]), 1), 0.05) == "worse" for look in (6, 12, 24))
        for row in logs
    )
    assert alarms < 10


def test_timed_runs_alternate_in_one_job_that_holds_nothing_else():
    run = Run("timing.enabled=true", "matrix.zero_stage=2")
    orders = [one for one in timing.first(run.manifest, run.evidence, budget=3) if one.pair != PROFILED]
    (here,), (queued,) = (packing.pack(orders, lambda order: 1.0, limit) for limit in (None, 3600))
    assert [one.stack[0] for one in here.alternating] == list("bccbbc")
    assert [[one.stack[0] for one in job_step] for job_step in queued.job_steps] == [
        ["b"],
        ["c", "c"],
        ["b", "b"],
        ["c"],
    ]
    assert queued.timed is True
    assert {(one.spec["probes"], one.spec["timed_steps"]) for one in orders} == {(False, 20)}


def test_weak_scaling_grows_the_batch_and_efficiency_is_by_node():
    seconds = {"n1-fp32": 0.1, "n2-fp32": 0.0625, "n2-fp32-weak": 0.125}
    run = timed(lambda cell: [(clocked(seconds[cell.id[14:]]),) * 2] * 6, "+sweep=scaling")
    for cell in run.plan.cells:
        for stack in ("baseline", "candidate"):
            facts = {"inputs": "same", "tokens_per_step": 32 * cell.global_batch}
            run.set(stack, replace(healthy(20), facts=facts), task=cell.id)
    assert [cell.global_batch for cell in run.plan.cells] == [16, 16, 32]
    points = [
        (one.series[-4:], one.nodes, one.efficiencies["candidate"]) for one in costs.scaling_points(run.verdict().cells)
    ]
    assert points == [("rong", 1, 1), ("rong", 2, pytest.approx(0.8)), ("weak", 1, 1), ("weak", 2, pytest.approx(0.8))]


def test_bus_bandwidth_is_that_of_nccl_tests_and_a_fall_in_it_blocks():
    pair = [clocked(seconds, measure="collective_time.all_reduce.1000000") for seconds in (0.001, 0.002)]
    cell = timed([pair] * 6, "+sweep=network", "matrix.nodes=2").cell()
    assert cell.stacks["baseline"].costs.bus_bandwidth == {"all_reduce": {1000000: pytest.approx(1.5e9)}}
    assert cell.outcome == "regression"
    assert cell.lead.signal == "bandwidth"


def test_flop_utilisation_is_given_only_where_the_peak_is_known():
    plan = request.read(["matrix.precision=bf16", "seq_len=2048"]).plan
    shape = {"multiplied": 7e9, "layers": 32, "attention_width": 4096}
    on = lambda name: flops.utilisation(plan.cells[0], plan, shape, [name], 6000)  # noqa: E731
    assert on("NVIDIA A100-SXM4-80GB with a CPU") == pytest.approx(45.221e9 * 3000 / 312e12, rel=1e-4)
    assert on("NVIDIA A10G") is None
    assert on("NVIDIA A100 MIG 1g.10gb") is None


def test_nccls_log_gives_its_network_and_version():
    log = "n1:7:7 [0] NCCL INFO NCCL version 2.27.3+cuda12.9\nn1:7:9 [0] NCCL INFO Using network AWS Libfabric\n"
    assert network.read_log(log) == ("AWS Libfabric", "2.27.3+cuda12.9")


@pytest.mark.parametrize(("seconds", "pairs"), [(0, 24), (1, 192), (3, 96), (6, 48), (600, 24)])
def test_by_default_short_runs_are_repeated_more_often(seconds, pairs):
    assert ratios.default_budget(seconds) == pairs
