"""When the stacks take their steps in turn, and what such runs count for, from made-up evidence."""

from dataclasses import replace

import numpy as np
import pytest

from runner.judge.timed_runs import PROFILED, task
from runner.scheduler import packing, timing
from runner.scheduler.tries import Tries
from tests.support.fake_costs import GIB, clocked, interleaved, noisy, timed, with_memory
from tests.support.fake_evidence import Run, ended

FAIR = (interleaved(clocked(0.1)), interleaved(clocked(0.1)))


def wanted(run):
    return [one for one in timing.pending(run.manifest, run.evidence, run.verdict()) if one.pair != PROFILED]


def test_load_that_both_stacks_met_at_the_same_steps_cancels():
    pairs = []
    for seed in range(6):
        load = np.random.default_rng(seed).choice([1, 1.7, 3], 20)
        on_the_candidate_alone = np.where(np.arange(20) % 7 == seed, 3, 1)
        pairs.append((interleaved(clocked(0.1 * load)), interleaved(clocked(0.107 * load * on_the_candidate_alone))))
    cell = timed(pairs).cell()
    assert cell.ratios[0].ratio == pytest.approx(1.07)
    assert "pairs of runs that took their steps in turn" in cell.lead.summary


@pytest.mark.parametrize(
    ("jobs", "spawned", "high", "outcome"),
    [(1, False, 1.02 * 1.0378, "incomplete"), (2, False, 1.02 * 1.0266, "pass"), (1, True, 1.02, "pass")],
)
def test_pairs_that_were_forked_from_the_same_parents_are_not_independent(jobs, spawned, high, outcome):
    def run(seconds, number):
        return replace(interleaved(clocked(seconds, job=f"jobs/{number % jobs}")), cold=spawned)

    cell = timed([(run(0.1, number), run(0.102, number)) for number in range(6)]).cell()
    assert (cell.ratios[0].high, cell.outcome) == (pytest.approx(high, abs=1e-4), outcome)


@pytest.mark.parametrize(
    ("memory", "gpus", "fits"),
    [
        ({}, 0, True),
        ({"peak_host_bytes": 12 * GIB}, 0, False),
        ({"peak_private_bytes": 12 * GIB}, 0, False),
        ({"peak_device_bytes": 25 * GIB}, 2, True),
        ({"peak_device_bytes": 35 * GIB}, 2, False),
    ],
)
def test_steps_are_interleaved_only_where_both_stacks_fit(memory, gpus, fits):
    run = with_memory(timed([], gpus=gpus), **memory)
    assert {one.interleaved for one in wanted(run)} == {fits}
    said = "may not fit in memory" in " ".join(with_memory(timed(noisy(1, 0.001, 6), gpus=gpus), **memory).cell().notes)
    assert said == (not fits)


def test_interleaving_can_be_turned_off():
    assert not any(
        one.interleaved for one in wanted(with_memory(timed([], "matrix.zero_stage=2", "timing.interleave=false")))
    )


@pytest.mark.parametrize(
    ("candidate", "why"),
    [
        (ended("crash"), "failed while both were up"),
        (replace(ended("crash", "CUDA out of memory"), facts={"warmed_up": True}), "CUDA out of memory"),
        (ended("lost", "a process was killed for lack of host memory"), "lack of host memory"),
        (ended("lost", "CUDA-capable device(s) is/are busy or unavailable"), "busy or unavailable"),
        (interleaved(clocked(0.1), missed_a_turn=True), "could not reach each other"),
        (interleaved(clocked(0.1), had_worker_processes=True), "would load data while it waits"),
        (interleaved(clocked(0.1), waits_with_a_thread_awake=0.9), "candidate stack go on working"),
        (interleaved(clocked(0.1), cores_used_while_waiting=0.9), "candidate stack go on working"),
    ],
)
def test_unfair_turns_and_want_of_room_neither_pass_nor_block_and_whole_runs_decide(candidate, why):
    candidate = candidate if candidate.interleaved else interleaved(candidate)
    run = with_memory(timed([(FAIR[0], candidate)] * 6))
    assert (run.cell().outcome, run.cell().ratios) == ("incomplete", [])
    assert [one.interleaved for one in wanted(run)] == [False] * 12

    for number in range(1, 7):
        name = task(run.plan.cells[0].id, number)
        run.set("baseline", FAIR[0], clocked(0.1, job="jobs/2"), task=name)
        run.set("candidate", candidate, clocked(0.12, job="jobs/2"), task=name)
    cell = run.cell()
    assert (cell.outcome, cell.ratios[0].interleaved) == ("regression", False)
    assert [finding.signal for finding in cell.findings] == ["step_time"]
    assert why in " ".join(cell.notes)


def three_stacks(third):
    run = with_memory(Run("timing.enabled=true", "matrix.zero_stage=2", stacks=("baseline", "candidate", "third")))
    for number in range(1, 7):
        name = task(run.plan.cells[0].id, number)
        run.on_both(FAIR[0], task=name).set("third", third, task=name)
    return run


def test_a_third_stack_that_works_while_it_waits_spoils_the_pairs_of_the_other_two():
    assert three_stacks(FAIR[0]).cell().outcome == "pass"
    assert three_stacks(interleaved(clocked(0.1), cores_used_while_waiting=1)).cell().outcome == "incomplete"


def test_whole_runs_have_all_their_tries_after_interleaving_has_failed():
    tries, requests = Tries(1), wanted(with_memory(timed([])))
    whole = [replace(request, steps_a_turn=0) for request in requests]
    assert [len(tries.take(asked)) for asked in (requests, whole, whole)] == [12, 12, 0]


def test_a_run_that_recorded_no_memory_is_not_said_to_lack_it():
    assert not any("memory together" in note for note in timed(noisy(1, 0.001, 6)).cell().notes)


@pytest.mark.parametrize("summary", ["RuntimeError: broke", "CUDA error: an illegal memory access was encountered"])
def test_a_crash_after_the_warm_up_blocks_though_the_steps_were_interleaved(summary):
    crash = interleaved(replace(ended("crash", summary), facts={"warmed_up": True}))
    alone = interleaved(clocked(0.1), missed_a_turn=True)
    assert with_memory(timed([(alone, crash), *[FAIR] * 6])).cell().outcome == "flaky"


def test_a_pair_whose_job_was_cut_off_is_interleaved_again():
    cut_off = interleaved(ended("lost", "its job was preempted"))
    run = with_memory(timed([*[FAIR] * 5, (cut_off, interleaved(clocked(0.5), missed_a_turn=True))]))
    assert [(one.pair, one.interleaved) for one in wanted(run)] == [(6, True), (6, True)]


def test_in_a_queue_interleaved_pairs_share_a_job_in_which_both_stacks_stay_up():
    run = with_memory(Run("timing.enabled=true", "matrix.zero_stage=2"))
    requests = timing.first(run.manifest, run.evidence, budget=None)
    (job,) = packing.pack(requests, lambda request: 1.0, 3600)
    assert [len(job_step) for job_step in job.job_steps] == [7, 7]
    assert "".join(one.stack[0] for one in job.alternating) == "cbbccbbccbbccb"
    for job in packing.pack(requests, lambda request: 100.0, 1200):
        assert [one.pair for one in job.job_steps[0]] == [one.pair for one in job.job_steps[1]]


@pytest.mark.parametrize(("seconds", "steps"), [(0.001, 5), (0.04, 3), (0.1, 1), (30, 1)])
def test_short_steps_are_taken_several_in_a_turn(seconds, steps):
    assert timing.steps_a_turn(clocked(seconds)) == steps
