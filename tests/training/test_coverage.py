"""On real stacks: what was named is tested, and what DeepSpeed misreports raises no alarm."""

import json

import pytest

from tests.support.real_runs import blocking, qualify

pytestmark = [pytest.mark.training, pytest.mark.slow]
BUCKETS = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(folder, **content):
    (folder / "mine.json").write_text(json.dumps({"gradient_clipping": 1.0, **content}))
    return f"ds_config={folder / 'mine.json'}"


def untested(finished):
    return [gap["name"] for gap in json.loads((finished.out / "verdict.json").read_text())["untested"]]


@pytest.fixture
def round_robin(tmp_path):
    zero = {"stage": 2, "round_robin_gradients": True, **BUCKETS}
    return (
        saved(tmp_path, gradient_accumulation_steps=4, zero_optimization=zero),
        "steps=4",
        "confirm=false",
        "diagnose=false",
    )


def test_round_robin_gradients_are_judged_in_full_and_qualify(round_robin, tmp_path):
    pins = ("baseline.deepspeed=0.20.2", "candidate.deepspeed=0.20.3")
    finished = qualify(tmp_path / "run", *round_robin, "matrix.offload=none,optimizer", *pins)
    assert finished.status == 0, finished.stdout
    assert list(finished.outcomes.values()) == ["pass", "pass"]
    assert [cell["stacks"]["candidate"]["missing"] for cell in finished.cells] == [[], []]


def test_round_robin_gradients_hide_no_real_fault(round_robin, tmp_path):
    finished = qualify(tmp_path / "run", *round_robin, "baseline.deepspeed=0.19.6", "candidate.deepspeed=0.19.5")
    assert finished.status == 1
    findings = blocking(finished.cell())
    assert findings[0]["factor_names"] == ["1/grad_accum"]
    assert "weights" not in {finding["signal"] for finding in findings}


def test_a_named_cell_whose_op_does_not_compile_or_whose_config_is_refused_is_untested(tmp_path):
    config = saved(tmp_path, gradient_allreduce_op="sum", zero_optimization={"stage": 2, **BUCKETS})
    cells = "only=[{ds_config:none},{ds_config:none,offload:optimizer,optimizer:deepspeed},{zero_stage:3}]"
    finished = qualify(tmp_path / "run", config, cells, "baseline.env.CXX=/bin/false", "steps=2")
    assert finished.status == 3
    assert list(finished.outcomes.values()) == ["pass", "skipped", "skipped"]
    assert finished.cells[2]["reason"].startswith("DeepSpeed refuses this config")
    assert untested(finished)[:2] == list(finished.outcomes)[1:]


def test_a_sweep_finds_the_fault_in_a_configs_own_scheduler(config_dir, tmp_path):
    rates = {"cycle_min_lr": 1e-4, "cycle_max_lr": 1e-3, "cycle_first_step_size": 6, "cycle_momentum": False}
    scheduler = {"type": "OneCycle", "params": rates | {"cycle_first_stair_count": 2}}
    config = saved(tmp_path, scheduler=scheduler, zero_optimization={"stage": 1, **BUCKETS})
    sweep = ("--config-dir", config_dir(sweep__rates="steps: 4\nmatrix: {schedule: [constant]}"), "+sweep=rates")
    pins = ("baseline.deepspeed=0.19.4", "candidate.deepspeed=0.19.3")
    finished = qualify(tmp_path / "run", *sweep, config, *pins, "confirm=false", "diagnose=false")
    assert finished.cell(schedule="constant")["outcome"] == "pass"
    assert blocking(finished.cell(schedule="own"))[0]["signal"] == "lr"


def with_model(config_dir, out, config, *arguments):
    folder = config_dir(model__mine=json.dumps({"config": config, "pretrain_steps": 2}))
    return qualify(out, "--config-dir", folder, "matrix.model=mine", "matrix.zero_stage=1", "steps=2", *arguments)


def test_an_encoder_is_trained_for_its_own_task(config_dir, tmp_path):
    finished = with_model(config_dir, tmp_path / "run", {"model_type": "bert", "vocab_size": 256, **LLAMA})
    assert finished.status == 0, finished.stdout + finished.stderr
    assert finished.cell()["architecture"] == "BertForMaskedLM"


def test_a_vision_tower_is_trained_on_images_and_is_untested_on_text_alone(config_dir, tmp_path):
    text = LLAMA | {"vocab_size": 300, "num_key_value_heads": 1, "head_dim": 16}
    vision = LLAMA | {"image_size": 16, "patch_size": 8}
    tokens = {"mm_tokens_per_image": 4, "image_token_index": 299, "boi_token_index": 297, "eoi_token_index": 298}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision, **tokens}
    assert with_model(config_dir, tmp_path / "images", config).status == 0
    finished = with_model(config_dir, tmp_path / "text", config, "matrix.task=causal_lm")
    assert finished.status == 3, finished.stdout + finished.stderr
    assert untested(finished) == ["model.vision_tower"]


@pytest.mark.long
def test_the_hpz_sweep_on_a_real_model_blocks_0_18_2_and_clears_0_18_3(tmp_path):
    sweep = ("+sweep=hpz", "matrix.model=smollm2-135m", "steps=3", "global_batch=4", "baseline.deepspeed=0.18.3")
    blocked = qualify(tmp_path / "blocked", *sweep, "candidate.deepspeed=0.18.2")
    assert blocked.status == 1
    assert {cell["axes"]["hpz"] for cell in blocked.cells if cell["outcome"] != "pass"} == {2}
    assert qualify(tmp_path / "cleared", *sweep).status == 0


def test_an_upgrade_of_peft_alone_gets_a_lora_cell_even_from_an_old_release(tmp_path):
    oldest = ("baseline.deepspeed=0.14.4", "baseline.transformers=4.45.2", "baseline.accelerate=1.0.1")
    upgrade = ("baseline.peft=0.11.1", "candidate.peft=0.12.0")
    finished = qualify(tmp_path / "run", *oldest, *upgrade, "matrix.zero_stage=2", "steps=3")
    assert finished.status == 0, finished.stdout
    assert finished.cell(adapter="lora")["outcome"] == "pass"


def test_stage_1_with_fp32_accumulation_is_judged_in_full(tmp_path):
    bf16 = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    config = saved(tmp_path, **bf16, gradient_accumulation_steps=2, zero_optimization={"stage": 1, **BUCKETS})
    finished = qualify(tmp_path / "run", config, "steps=4")
    assert finished.status == 0, finished.stdout
    assert finished.cell()["stacks"]["baseline"]["missing"] == []


def test_a_resume_from_a_universal_checkpoint_that_breaks_deepspeeds_reader_passes(tmp_path):
    config = saved(tmp_path, data_types={"grad_accum_dtype": "fp32"}, zero_optimization={"stage": 1, **BUCKETS})
    settings = ["zero_stage:2,ds_config:none", "zero_stage:2,ds_config:none,offload:optimizer", "precision:bf16"]
    cells = ",".join(f"{{{one},scenario:resume,resume_from:universal}}" for one in settings)
    finished = qualify(tmp_path / "run", config, f"only=[{cells}]", "steps=4", "baseline.deepspeed=0.19.6")
    assert list(finished.outcomes.values()) == ["pass"] * 3, finished.stdout
    assert all("were read in its place" in " ".join(cell["notes"]) for cell in finished.cells)
