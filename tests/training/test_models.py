"""Models of every task, shrunk, on real stacks."""

import json

import pytest

from tests.support.model_configs import LLAMA_70B
from tests.support.real_runs import blocking, qualify, verb, with_faults

pytestmark = pytest.mark.training
SHORT = ("steps=4", "global_batch=4", "confirm=false", "diagnose=false")
TASKS = {
    "causal_lm": "tiny:qwen2",
    "seq2seq": "tiny:t5",
    "masked_lm": "tiny:bert",
    "sequence_classification": "tiny:llama",
    "token_classification": "tiny:bert",
    "image_text": "tiny:qwen2_vl",
    "speech_to_text": "tiny:moonshine",
}
OWN_CODE = """
import pathlib
import transformers

pathlib.Path({mark!r}).touch()


class MineConfig(transformers.LlamaConfig):
    model_type = "mine"


class MineForCausalLM(transformers.LlamaForCausalLM):
    config_class = MineConfig
"""


def cells(*points):
    quoted = [",".join(f"{axis}:'{value}'" for axis, value in point.items()) for point in points]
    return "only=[" + ",".join(f"{{{point}}}" for point in quoted) + "]"


def untested(finished):
    return {gap["name"]: gap["reason"] for gap in json.loads((finished.out / "verdict.json").read_text())["untested"]}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One run for all that follows, since each run pays for its imports."""
    points = [{"model": model, "task": task, "rows": "padded"} for task, model in TASKS.items()]
    points += [{"model": "tiny-moe", "router_loss": "true", "driver": driver} for driver in ("engine", "trainer")]
    points += [{"model": "tiny:lama"}, {"model": "tiny:t5", "task": "seq2seq", "rows": "packed"}]
    return qualify(tmp_path_factory.mktemp("mixed") / "run", cells(*points), *SHORT)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_matches_its_reference_at_stage_3(mixed, task):
    assert mixed.cell(task=task, rows="padded")["outcome"] == "pass", mixed.stdout


def test_a_healthy_router_loss_passes_and_trainers_miscount_is_found(mixed):
    assert mixed.cell(router_loss="true", driver="engine")["outcome"] == "pass"
    first = blocking(mixed.cell(router_loss="true", driver="trainer"))[0]
    assert "The router loss is counted 2 times" in first["summary"]
    assert first["explanations"][0]["link"].endswith("48690")


def test_what_cannot_be_prepared_costs_only_its_own_cells_and_says_why(mixed):
    assert mixed.cell(model="tiny:lama")["outcome"] == "skipped"
    assert "has no model type lama. Did you mean llama?" in untested(mixed)["model=tiny:lama"]
    assert "has no packed rows" in mixed.cell(rows="packed")["reason"]


def test_the_report_lists_each_architecture(mixed):
    assert "| tiny:t5 | T5ForConditionalGeneration | seq2seq |" in (mixed.out / "report.md").read_text()


@pytest.mark.slow
def test_a_shrunk_70b_config_qualifies_an_upgrade_and_blocks_a_bad_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    model = f"matrix.model=tiny:{tmp_path / 'config.json'}"
    pins = ("baseline.deepspeed=0.20.2", "candidate.deepspeed=0.20.3")
    assert qualify(tmp_path / "good", "+sweep=smoke", model, *pins).status == 0
    pins = ("baseline.deepspeed=0.18.3", "candidate.deepspeed=0.18.2")
    assert qualify(tmp_path / "bad", "matrix.hpz=2", model, *pins, *SHORT).status == 1


@pytest.mark.slow
def test_a_fault_is_caught_in_models_of_other_tasks(tmp_path):
    models = "matrix.model=tiny:t5,tiny:bert,tiny:llava"
    finished = with_faults(tmp_path, "gradients_doubled", models, "matrix.driver=engine", *SHORT)
    assert list(finished.outcomes.values()) == ["regression"] * 3


@pytest.mark.slow
def test_the_softmax_taken_twice_in_the_router_loss_is_a_regression(tmp_path):
    pins = ("baseline.transformers=5.6.0", "candidate.transformers=5.5.4")
    finished = qualify(tmp_path / "run", cells({"model": "tiny-moe", "router_loss": "true"}), *pins, *SHORT)
    assert finished.cell()["outcome"] == "regression"
    assert not any(finding["of_reference"] for finding in finished.cell()["findings"])


@pytest.mark.slow
def test_what_is_unused_or_unusual_by_design_raises_no_alarm(tmp_path):
    points = [
        {"model": "tiny:switch_transformers"},  # an expert gets no token on one rank
        {"model": "tiny:jetmoe", "task": "sequence_classification"},  # its attention has experts, and calls them all
        {"model": "tiny:blenderbot-small"},  # the gradient of a bias cancels out
        {"model": "tiny:llava", "parallel": "ddp"},  # the tower's last layer is not used
        {"model": "tiny:bert", "parallel": "fsdp2"},  # a tied embedding is in a layer that is sharded by itself
        {"model": "tiny:mamba", "driver": "trainer"},  # Trainer decays a norm with an unusual name
        {"model": "tiny:parakeet_ctc", "grad_accum": 2},  # batch norm
        {"model": "tiny:mixtral", "router_loss": "true", "rows": "packed"},
    ]
    finished = qualify(tmp_path / "run", cells(*points), *SHORT)
    assert finished.status == 0, finished.stdout


@pytest.mark.slow
def test_a_models_own_code_runs_only_if_it_is_allowed(tmp_path):
    (tmp_path / "mine").mkdir()
    auto_map = {"AutoConfig": "code.MineConfig", "AutoModelForCausalLM": "code.MineForCausalLM"}
    config = LLAMA_70B | {"model_type": "mine", "architectures": ["MineForCausalLM"], "auto_map": auto_map}
    (tmp_path / "mine/config.json").write_text(json.dumps(config))
    (tmp_path / "mine/code.py").write_text(OWN_CODE.format(mark=str(tmp_path / "it ran")))
    model = f"matrix.model=tiny:{tmp_path / 'mine'}"

    refused = qualify(tmp_path / "refused", model, *SHORT)
    assert refused.status == 2
    assert "trust_remote_code=true" in refused.stderr
    assert not (tmp_path / "it ran").exists()

    allowed = qualify(tmp_path / "allowed", model, "trust_remote_code=true", *SHORT)
    assert allowed.status == 0, allowed.stdout + allowed.stderr
    assert allowed.cell()["architecture"] == "MineForCausalLM"


@pytest.mark.slow
def test_a_checkpoint_that_lacks_the_head_for_its_task_gets_one_head_for_all_cells(mixed, tmp_path):
    checkpoint = mixed.out / "inputs/weights.tiny.bert.masked_lm"
    before = (checkpoint / "model.safetensors").read_bytes()
    tasks = "matrix.task=auto,sequence_classification"
    finished = qualify(tmp_path / "run", f"matrix.model={checkpoint}", tasks, *SHORT)
    assert finished.status == 0, finished.stdout + finished.stderr
    assert [cell["architecture"] for cell in finished.cells] == ["BertForMaskedLM", "BertForSequenceClassification"]
    assert (checkpoint / "model.safetensors").read_bytes() == before


@pytest.mark.slow
def test_a_type_that_only_the_candidate_has_is_judged_on_it_alone(tmp_path):
    oldest = ("baseline.deepspeed=0.14.4", "baseline.transformers=4.45.2", "baseline.accelerate=1.0.1")
    points = cells({"model": "tiny:qwen3", "zero_stage": 2}, {"model": "tiny:t5", "zero_stage": 2})
    finished = qualify(tmp_path / "run", points, *oldest, "candidate.transformers=4.57.6", *SHORT)
    assert list(finished.outcomes.values()) == ["pass", "pass"], finished.stdout
    assert finished.cell(model="tiny:qwen3")["stacks"]["baseline"]["status"] == "unsupported"


@pytest.mark.slow
def test_tiny_all_takes_the_types_that_the_stack_has_for_the_task():
    status, printed = verb("plan", "matrix.model=tiny:all", "matrix.task=seq2seq")
    assert status == 0
    assert "tiny.t5-seq2seq-z3-n1-fp32" in printed
    assert "tiny.llama" not in printed
