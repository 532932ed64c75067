"""Shrunk models, tasks and the router loss, as they are planned."""

import json
import math

import pytest

from runner.errors import UsageError
from runner.plan import hub, request
from runner.plan.cells import Plan
from tests.support.model_configs import LLAMA_70B


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "big/config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path / "big"


@pytest.fixture
def on_the_hub(folder, monkeypatch):
    """Every name gives the folder. Returns what was asked for."""
    asked = []
    monkeypatch.setattr(hub, "download", lambda *arguments: asked.append(arguments) or folder)
    return asked


def only_model(*arguments, **options):
    (model,) = request.read(arguments, **options).plan.models.values()
    return model


def test_a_type_needs_no_file_and_has_a_readable_id():
    plan = request.read(["matrix.model=tiny:llama,tiny-llama"]).plan
    assert [cell.id for cell in plan.cells] == ["tiny.llama-z3-n1-fp32", "tiny-llama-z3-n1-fp32"]
    assert plan.models["tiny:llama"].config == {"model_type": "llama"}


@pytest.mark.parametrize("name", ["{folder}", "{folder}/config.json", "org/big", "qwen2-7b"])
def test_only_the_config_is_read(folder, on_the_hub, name):
    model = only_model(f"matrix.model=tiny:{name.format(folder=folder)}")
    assert (model.shrink, model.config, model.source) == (True, LLAMA_70B, None)
    assert all(patterns == ["config.json"] for _, patterns in on_the_hub)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(folder, encoding):
    (folder / "config.json").write_bytes(json.dumps(LLAMA_70B, indent=1).replace("\n", "\r\n").encode(encoding))
    assert only_model(f"matrix.model=tiny:{folder}").config == LLAMA_70B


def test_an_infinite_setting_survives_being_stored(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba2", "time_step_limit": [0, math.inf]}))
    plan = request.read([f"matrix.model=tiny:{folder}"]).plan
    (model,) = Plan.model_validate_json(plan.model_dump_json()).models.values()
    assert model.config["time_step_limit"] == [0, {"__float__": "Infinity"}]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"model_type": "llama",', "is not valid JSON"),
        ("[]", "has no model_type"),
        ('{"zero_optimization": {}}', "has no model_type"),
        ('{"model_type": "llama", "a": ' + "[" * 40 + "]" * 40 + "}", "nests deeper"),
        (" " * 2**21, "above the limit"),
    ],
    ids=["cut short", "a list", "another config", "deep", "large"],
)
def test_a_file_that_is_no_config_is_refused(folder, text, problem):
    (folder / "config.json").write_text(text)
    with pytest.raises(UsageError, match=problem):
        request.read([f"matrix.model=tiny:{folder}"])


def test_a_models_code_is_taken_only_if_it_is_allowed(folder):
    (folder / "config.json").write_text(json.dumps(LLAMA_70B | {"auto_map": {"AutoConfig": "code.Config"}}))
    assert only_model(f"matrix.model=tiny:{folder}").source is None
    assert only_model(f"matrix.model=tiny:{folder}", "trust_remote_code=true").source == str(folder)


def test_tiny_all_stands_for_the_given_types_and_only_a_typed_one_must_be_tested():
    plan = request.read(["matrix.model=tiny:all,tiny:t5"], model_types=["bert", "t5"]).plan
    assert [cell.model for cell in plan.cells] == ["tiny:t5", "tiny:bert"]
    assert plan.optional_models == ["tiny:bert"]
    assert [asked.name for asked in plan.requested] == ["tiny.t5-z3-n1-fp32"]


def test_the_models_of_a_shipped_sweep_are_optional_and_those_of_a_users_are_not(config_dir):
    shipped = request.read(["+sweep=models"]).plan
    assert len(shipped.models) >= 40
    assert shipped.optional_models == list(shipped.models)
    own = config_dir(sweep__mine="matrix: {model: ['tiny:t5', 'tiny:bert']}")
    assert request.read(["+sweep=mine"], [own]).plan.optional_models == []


def test_optional_models_must_still_test_the_values_that_were_typed():
    plan = request.read(["matrix.model=tiny:all", "matrix.rows=even,packed"], model_types=["bert", "t5"]).plan
    assert [asked.name for asked in plan.requested] == ["rows=even", "rows=packed"]


def test_a_model_that_is_typed_in_any_setting_is_not_optional():
    assert request.read(["+sweep=smoke", "only=[{model:'tiny:lama'},{model:tiny-llama}]"]).plan.optional_models == []


def groups(*arguments, **options):
    return {cell.reference_group for cell in request.read([*arguments, "matrix.grad_accum=1,4"], **options).plan.cells}


def test_cells_share_a_reference_across_micro_batches_only_if_rows_cannot_affect_each_other(folder, on_the_hub):
    assert len(groups("matrix.model=tiny-moe")) == 1
    assert len(groups("matrix.model=tiny-moe", "matrix.router_loss=true")) == 2
    assert len(groups("matrix.model=org/big", may_fetch=True)) == 1
    (folder / "config.json").write_text(json.dumps(LLAMA_70B | {"output_router_logits": True}))
    assert len(groups("matrix.model=org/big", may_fetch=True)) == 2
    assert len(groups(f"matrix.model={folder}")) == 2


def test_a_router_loss_needs_experts():
    (skip,) = request.read(["matrix.router_loss=true"]).plan.skipped
    assert "needs a mixture of experts" in skip.reason


def test_the_release_sweep_has_the_router_loss_under_each_driver_and_models_of_other_tasks():
    cells = request.read(["+sweep=release"]).plan.cells
    plain = {"router_loss": "true", "precision": "fp32", "scenario": "train"}
    assert len({cell.axes["driver"] for cell in cells if plain.items() <= cell.axes.items()}) == 5
    assert {"tiny:t5", "tiny:bert", "tiny:llava", "tiny:whisper"} <= {cell.model for cell in cells}


def test_a_command_can_have_an_axis_of_its_own_named_task():
    plan = request.read(["command=train {{task}} {{model}}", "matrix.task=mrpc,cola"]).plan
    assert [cell.axes["task"] for cell in plan.cells] == ["mrpc", "cola"]
    assert plan.models_and_tasks() == [("tiny-llama", "auto")]


@pytest.mark.parametrize("site", [[], ["launcher=slurm", "device=cuda", "procs_per_node=8", "site.gpu_memory_gb=80"]])
def test_plan_offers_to_shrink_a_model_that_is_too_large(cli, folder, site):
    (folder / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 8000}))
    _, _, warnings = cli("plan", "--json", f"matrix.model={folder}", *site)
    assert "is too large for this site" in warnings
    assert f"matrix.model=tiny:{folder}" in warnings
    assert "too large" not in cli("plan", "--json", f"matrix.model=tiny:{folder}", *site)[2]
