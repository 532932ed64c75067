"""Outcomes that need a fault on real ranks. A package added to the candidate stack supplies it."""

import pytest

from tests.support.real_runs import blocking, qualify, with_faults

pytestmark = [pytest.mark.training, pytest.mark.slow]
STAGED = [
    "beta2_0_999_for_0_95",
    "one_norm_layer_frozen",
    "tie_broken",
    "optimizer_state_in_bf16",
    "one_replica_drifts",
    "model_code_changed",
    "norm_no_longer_reported",
    "bf16_support_lost",
    "wrong_only_the_first_time",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    matrix = ("matrix.model=tiny-tied", "matrix.zero_stage=2", "matrix.precision=bf16")
    return with_faults(tmp_path_factory.mktemp("staged"), STAGED, *matrix)


@pytest.mark.parametrize(
    ("fault", "measure"),
    [
        ("beta2_0_999_for_0_95", "second_moment"),
        ("one_norm_layer_frozen", "gradients"),
        ("tie_broken", "tied"),
        ("optimizer_state_in_bf16", "state_precision"),
        ("one_replica_drifts", "replicas"),
        ("bf16_support_lost", "feature"),
    ],
)
def test_a_silent_fault_in_bf16_is_a_regression_on_its_own_signal(run, fault, measure):
    cell = run.cell(fault)
    assert cell["outcome"] == "regression"
    assert cell["confirmed"] is True
    assert measure in [finding["measure"] for finding in blocking(cell)]


def test_a_frozen_tensor_is_named(run):
    first = blocking(run.cell("one_norm_layer_frozen"))[0]
    assert first["shape"] == "frozen"
    assert first["tensors"] == ["model.layers.1.input_layernorm.weight"]


def test_a_change_in_the_models_own_code_shows_between_the_references(run):
    cell = run.cell("model_code_changed")
    assert cell["outcome"] == "regression"
    assert {finding["of_reference"] for finding in cell["findings"]} == {True}


def test_a_signal_that_the_candidate_lost_is_not_agreement(run):
    cell = run.cell("norm_no_longer_reported")
    assert cell["outcome"] == "incomplete"
    assert cell["stacks"]["candidate"]["missing"] == ["grad_norm"]


def test_a_fault_that_does_not_come_again_is_flaky(run):
    assert run.cell("wrong_only_the_first_time")["outcome"] == "flaky"


def test_a_rank_killed_from_outside_is_run_again_and_is_no_fault_of_the_stack(tmp_path):
    cell = with_faults(tmp_path, "killed_from_outside_the_first_time", "matrix.zero_stage=1", side="baseline").cell()
    assert cell["outcome"] == "pass"
    assert cell["stacks"]["baseline"]["attempts"] == 2


def test_shards_are_read_in_place_of_whole_tensors_after_step_1_unless_they_did_not_add_up(tmp_path):
    cells = ("paired=[{zero_stage:[1,2,3,3],hpz:[1,1,1,2]}]", "steps=4")
    finished = with_faults(tmp_path, "gradient_readers_changed+master_readers_changed", *cells, side="baseline")
    assert [(cell["outcome"], cell["stacks"]["baseline"]["missing"]) for cell in finished.cells] == [("pass", [])] * 4


def test_fp16_steps_that_overflow_are_replayed_in_the_reference(tmp_path):
    faults = "fp16_allowed+loss_scale_starts_too_high"
    finished = with_faults(tmp_path, faults, "matrix.zero_stage=1,2,3", "matrix.precision=fp16", side="baseline")
    assert list(finished.outcomes.values()) == ["pass"] * 3
    assert all("fp16 overflowed at step 1" in " ".join(cell["notes"]) for cell in finished.cells)


def test_a_control_cell_allows_for_the_rounding_of_another_attention_kernel(tmp_path):
    matrix = ("matrix.attention=sdpa,eager", "matrix.precision=bf16", "steps=4", "seed=121", "reference=control")
    assert list(qualify(tmp_path / "run", *matrix).outcomes.values()) == ["skipped", "pass"]


def test_a_control_cell_finds_the_stale_shard_with_no_reference(tmp_path):
    matrix = (
        "matrix.hpz=1,2",
        "matrix.precision=bf16",
        "matrix.scenario=eval_first",
        "reference=control",
        "confirm=false",
        "diagnose=false",
    )
    finished = qualify(tmp_path / "run", *matrix, "baseline.deepspeed=0.18.3", "candidate.deepspeed=0.18.2")
    assert list(finished.outcomes.values()) == ["pass", "regression"]
    assert blocking(finished.cell(hpz=2))[0]["measure"] == "initial_loss"
    assert "and its reordered repeats stand in for the reference" in finished.stdout
    assert not list(finished.out.glob("attempts/*/reference.*"))
