"""What got slower, from made-up profiles."""

from dataclasses import replace

from runner.judge.timed_runs import PROFILED, task
from runner.store.attempt import ProfileEntry
from tests.support.fake_costs import clocked, series, timed
from tests.support.fake_evidence import ended

BEFORE = {
    "ds/zero.py:fetch": (60, 0.030),
    "ds/utils.py:count": (1, 0.001),
    "torch/distributed/c.py:all_reduce": (5, 0.01),
}
AFTER = {
    "ds/zero.py:fetch": (60, 0.001),
    "ds/zero.py:_fetch_impl": (60, 0.029),
    "ds/utils.py:count": (21, 0.019),
    "torch/distributed/c.py:all_reduce": (5, 0.04),
}


def profiled(functions, kernels):
    by_kind = {"functions": functions, "kernels": kernels, "operators": {"aten::mm": (7, 0.001)}}
    profile = {
        kind: {
            name: ProfileEntry(*figures, "ds/zero.py:hook" * (kind == "functions")) for name, figures in entries.items()
        }
        for kind, entries in by_kind.items()
    }
    return replace(ended("ok"), profile=profile)


def slower(factor=1.2):
    def with_phases(run, backward):
        return replace(run, traces=run.traces | {"forward_time": series([0.03]), "backward_time": series([backward])})

    run = timed([(with_phases(clocked(0.1), 0.05), with_phases(clocked(0.1 * factor), 0.07))] * 6)
    name = task(run.plan.cells[0].id, PROFILED)
    run.set("baseline", profiled(BEFORE, {"gemm": (3, 0.002)}), task=name)
    return run.set("candidate", profiled(AFTER, {"gemm": (3, 0.006)}), task=name)


def test_a_slowdown_names_the_phase_the_function_and_the_kernel():
    assert slower().cell().lead.slower_in == (
        "The slowdown is largest in the backward pass, which takes 20 ms more a step. "
        "The function that grew most is ds/utils.py:count, called by "
        "ds/zero.py:hook: by 18 ms a step under the profiler, in 21 calls where the baseline makes 1. The kernel that "
        "grew most is gemm: by 4 ms a step under the profiler, in 3 calls where the baseline makes 3."
    )


def test_work_that_only_moved_is_not_named_and_a_wait_for_other_ranks_comes_last():
    names = [item.name for item in slower().cell().growth if item.kind == "function"]
    assert names == ["ds/utils.py:count", "torch/distributed/c.py:all_reduce"]


def test_calls_are_counted_in_a_cell_that_is_no_slower_and_block_nothing():
    cell = slower(1.0).cell()
    assert (cell.outcome, cell.growth) == ("pass", [])
    assert [(side.costs.python_calls, side.costs.operator_calls) for side in cell.stacks.values()] == [
        (66, 7),
        (146, 7),
    ]


def test_a_profiler_that_crashes_changes_no_outcome():
    for factor, outcome in ((1.0, "pass"), (1.2, "regression")):
        run = slower(factor)
        cell = run.set("candidate", ended("crash"), task=task(run.plan.cells[0].id, PROFILED)).cell()
        assert (cell.outcome, cell.growth) == (outcome, [])
