"""What is run again, given what is stored."""

import pytest

from runner.plan import request
from runner.scheduler import forecast, pending
from runner.scheduler.workloads.built_in import UNBUILT
from runner.store.attempt import Attempt, Evidence
from runner.store.folder import RunFolder

CELL, OP = "tiny-llama-z3-n1-fp32-optim_deepspeed", "op.FusedAdamBuilder"


@pytest.fixture
def cell_order(tmp_path):
    draft = forecast.draft(request.read(["matrix.optimizer=deepspeed"]), RunFolder(tmp_path), {})

    def given(op, cell=()):
        attempts = {
            ("baseline", task): [Attempt("baseline", task, number, *one) for number, one in enumerate(own, start=1)]
            for task, own in ((OP, op), (CELL, cell))
        }
        evidence = forecast.evidence(draft.manifest, Evidence(attempts), draft.settings.site)
        return next((one for one in pending.measurements(draft.manifest, evidence) if one.task == CELL), None)

    return given


def test_a_build_that_was_lost_makes_a_cell_wait_for_it_and_not_skip(cell_order):
    order = cell_order(op=[("lost",)])
    assert order.spec["unbuilt_op"] == ""
    assert order.ops == ("inputs/op.baseline.FusedAdamBuilder",)


def test_a_cell_skipped_for_its_op_runs_once_the_op_builds(cell_order):
    reason = cell_order(op=[("crash",)]).spec["unbuilt_op"]
    assert reason.startswith(UNBUILT)
    assert cell_order(op=[("crash",)], cell=[("unsupported", reason)]) is None
    assert cell_order(op=[("crash",), ("ok",)], cell=[("unsupported", reason)]).spec["unbuilt_op"] == ""


@pytest.mark.parametrize(("status", "again"), [("lost", True), ("unusable", True), ("crash", False), ("ok", False)])
def test_only_an_attempt_that_says_nothing_of_the_stack_is_repeated(cell_order, status, again):
    assert (cell_order(op=[("ok",)], cell=[(status,)]) is not None) == again


def test_the_repeats_of_a_control_that_packs_rows_keep_their_order_and_round_differently(tmp_path):
    draft = forecast.draft(request.read(["matrix.driver=sft", "matrix.trainer.packing=true"]), RunFolder(tmp_path), {})
    evidence = forecast.evidence(draft.manifest, Evidence({}), draft.settings.site)
    specs = [one.spec for one in pending.measurements(draft.manifest, evidence) if one.task.startswith("control")]
    assert {spec["row_order"] for spec in specs} == {0}
    assert len({spec["noise_seed"] for spec in specs}) == len(specs) > 1
