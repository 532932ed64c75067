"""Silent faults in real DeepSpeed releases, with the figures that were first measured for them on other models."""

import pytest

from tests.support.real_runs import blocking, qualify

pytestmark = [pytest.mark.training, pytest.mark.slow]


@pytest.fixture(scope="module")
def from_0_17_5(tmp_path_factory):
    pairs = "paired=[{zero_stage:[2,0],grad_accum:[4,1],precision:[fp32,bf16]}]"
    pins = ("baseline.deepspeed=0.17.5", "candidate.deepspeed=0.18.2,0.18.4")
    return qualify(tmp_path_factory.mktemp("releases") / "run", "matrix.nodes=1", pairs, "confirm=false", *pins)


def test_the_release_before_them_has_no_finding(from_0_17_5):
    assert [
        one["summary"] for cell in from_0_17_5.cells for one in cell["findings"] if one["stack"] == "baseline"
    ] == []


def test_lost_micro_batch_gradients(from_0_17_5):
    cell = from_0_17_5.cell("0.18.2", zero_stage=2)
    finding = next(one for one in blocking(cell) if one["signal"] == "grad_norm")
    assert cell["outcome"] == "regression"
    assert finding["step"] == 1
    assert finding["observed"] < finding["expected"]


def test_gradients_divided_twice_with_the_factor_named(from_0_17_5):
    cell = from_0_17_5.cell("0.18.4", zero_stage=2)
    assert cell["outcome"] == "regression"
    assert blocking(cell)[0]["factor"] == pytest.approx(0.25, rel=0.0001)
    assert "The factor equals 1/grad_accum." in blocking(cell)[0]["summary"]


def test_gradients_never_cleared(from_0_17_5):
    cell = from_0_17_5.cell("0.18.4", zero_stage=0)
    assert cell["outcome"] == "regression"
    assert any(one["signal"] == "grad_norm" and one["observed"] > one["expected"] for one in blocking(cell))


def test_one_fault_replaced_by_another_is_a_regression_although_both_stacks_are_wrong(tmp_path):
    pins = ("baseline.deepspeed=0.18.2", "candidate.deepspeed=0.18.3")
    cell = qualify(tmp_path / "run", "matrix.zero_stage=2", "matrix.grad_accum=4", "confirm=false", *pins).cell()
    assert cell["outcome"] == "regression"
    assert {one["stack"] for one in cell["findings"]} == {"baseline", "candidate"}
