import json
import random

import pytest
import yaml

from runner.dsconfig import reader
from runner.errors import UsageError
from runner.plan import request
from runner.plan.cell_config import builtin
from runner.scheduler import workloads
from runner.store.attempt import Evidence

CLEAN = {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 500_000_000},
    "bf16": {"enabled": True},
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-05, "betas": [0.8, 0.9]}},
}
TEXT = json.dumps(CLEAN, indent=2)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="mine.json"):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def planned(path, *arguments):
    return request.read([f"ds_config={path}", *arguments]).plan


def as_messy_json(value, rng):
    def gap():
        return rng.choice(["", " ", "\n", "\r\n", "\t", ' // a "note", {\n', " /* } */ ", " # it's\n"])

    if isinstance(value, dict):
        items = [f"{gap()}{as_messy_json(key, rng)}:{gap()}{as_messy_json(item, rng)}" for key, item in value.items()]
        items += ['"_comment": "see // this"'] * rng.randint(0, 2)
        rng.shuffle(items)
        return "{" + ",".join(items) + rng.choice(["", ","]) + gap() + "}"
    if value == 500_000_000:
        return rng.choice(["5e8", "5E+8", "5.0e8", "500000000", '"5e8"'])
    return rng.choice([json.dumps, repr])(value)


@pytest.mark.parametrize("seed", range(100))
def test_a_file_as_people_save_it_reads_like_the_clean_one(saved, seed):
    rng = random.Random(seed)
    if seed % 5:
        name = "a.json"
        text = as_messy_json(CLEAN, rng)
    else:
        name = "a.yml"
        text = yaml.safe_dump(CLEAN).replace("500000000", "5e8")
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    content = reader.read(saved(text.encode(encoding), name)).content
    assert json.dumps(content, sort_keys=True) == json.dumps(CLEAN, sort_keys=True)


@pytest.mark.parametrize("position", [position for position, character in enumerate(TEXT) if character in '{}[],:"'])
def test_any_missing_punctuation_is_refused_with_its_place(saved, position):
    with pytest.raises(UsageError, match=r"line \d+, column \d+: "):
        reader.read(saved(TEXT[:position] + TEXT[position + 1 :]))


@pytest.mark.parametrize("seed", range(200))
def test_a_damaged_file_plans_or_is_refused_and_never_crashes(saved, seed):
    rng = random.Random(seed)
    text = list(TEXT if seed % 2 else yaml.safe_dump(CLEAN))
    for _ in range(rng.randint(1, 3)):
        text[rng.randrange(len(text))] = rng.choice([*"{}[]:,\"'\\/*&!-0e\n\t\0é", "null", "[]"])
    try:
        assert isinstance(
            reader.read(saved("".join(text), "a.json" if seed % 2 else "a.yaml")).content["zero_optimization"], dict
        )
    except UsageError as error:
        assert "a.json" in str(error) or "a.yaml" in str(error)


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ('{\n "steps_per_print": 1\n "bf16": {}}', "a.json", "line 2, column 22: a comma is missing"),
        ('{\n "bf16": {\n  "enabled": true,\n "fp16": {}\n}', "a.json", "brace } is missing, probably for line 2"),
        ('{\n  /"gradient_accumulation_steps": 1}', "a.json", "line 2, column 3: a stray /"),
        ('{"zero_optimization": {"stage": ${stage}}}', "a.json", "column 33: ${stage} is a placeholder"),
        ('{"zero_optimization": {"stage": "${stage}"}}', "a.json", "${stage} is a placeholder"),
        ("zero_optimization:\n  stage: {{ stage }}", "a.yaml", "line 2, column 10: {{ stage }} is a placeholder"),
        ('{"bf16": {},\n"bf16": {}}', "a.json", "line 2, column 1: the key bf16 is a duplicate of the one on line 1"),
        ("bf16: {}\nbf16: {}", "a.yaml", "line 2, column 1: the key bf16 is a duplicate"),
        ('{"bf16": {"enabled": true}, "fp16": {"enabled": true}}', "a.json", "both enabled"),
        ('{"zero_optimization": {"stage": 4}}', "a.json", "must be 0, 1, 2 or 3"),
        ('{"gradient_accumulation_steps": 1.5}', "a.json", "must be a whole number"),
        ("optimizer: {type: Adam, params: {lr: fast}}", "a.yaml", "lr must be a number"),
        ('{"model_type": "llama"}', "a.json", "has none of DeepSpeed's keys"),
        ("", "a.json", "is empty"),
        ('{"a":' * 5000, "a.json", "nests deeper"),
        ("a: " + "[" * 5000, "a.yaml", "nests deeper"),
        ("a: &a [*a]", "a.yaml", "nests deeper"),
        ("k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(9)), "a.yaml", "aliases"),
        (" " * (2 << 20), "a.json", "above the limit"),
        ("distributed_type: FSDP", "a.yaml", "does not use DeepSpeed"),
        ("deepspeed_config: {deepspeed_config_file: gone.json}", "a.yaml", "points at gone.json"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_is_refused_with_the_cause(saved, text, name, cause):
    with pytest.raises(UsageError) as raised:
        reader.read(saved(text, name))
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (
            {"zero_optimization": {"stage": 1, "offload_param": {"device": "cpu"}}},
            "at stage 1, offload_param does nothing",
        ),
        ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}, "larger than the world of 2 ranks"),
        (
            {"train_batch_size": 9, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1},
            "multiply out",
        ),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "Did you mean overlap_comm?"),
        ({"zero_optimisation": {"stage": 2}, "bf16": {}}, "Did you mean zero_optimization?"),
        ({"zero_optimization": {"stage": 2, "gradient_clipping": 1}}, "belongs at the top level"),
        ({"zero_optimization": {"stage": 2, "_comment": "x"}}, "rejects the comment key"),
        ({"zero_optimization": {"stage": None}, "bf16": {}}, "stage is null"),
        ('{"bf16": {"enabled": True}}', "reads Python's True"),
    ],
)
def test_plan_warns(cli, saved, content, warning):
    status, _, err = cli("plan", f"ds_config={saved(content)}")
    assert status == 0
    assert warning in err


def test_the_files_own_settings_are_kept_and_the_reference_follows(saved):
    plan = planned(saved(CLEAN | {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 3}))
    (cell,) = plan.cells
    assert cell.axes["zero_stage"] == 2
    assert cell.axes["offload"] == "optimizer"
    assert cell.axes["precision"] == "bf16"
    assert cell.axes["grad_accum"] == 4
    assert cell.max_grad_norm == 0.5
    assert cell.micro_batch == 3
    assert builtin.compiled_ops(cell.axes, cell.ds_config) == ["CPUAdamBuilder"]
    params = {"lr": 1e-05, "betas": [0.8, 0.9], "eps": 1e-8, "weight_decay": 0.0}
    assert cell.follows == {"optimizer": {"type": "AdamW", "params": params}}  # DeepSpeed's Adam decouples its decay


def test_named_axes_override_it_and_settings_unused_at_the_stage_are_dropped(saved):
    zero = {"stage": 3, "zero_hpz_partition_size": 2, "cpu_offload": True, "offload_param": {"device": "cpu"}}
    cells = planned(
        saved(CLEAN | {"zero_optimization": zero}), "matrix.zero_stage=0,2,3", "matrix.precision=fp32"
    ).cells
    assert [(cell.axes["offload"], cell.axes["hpz"]) for cell in cells] == [("none", 1), ("optimizer", 1), ("all", 2)]
    assert [sorted(key for key in cell.ds_config["zero_optimization"] if "offload" in key) for cell in cells] == [
        [],
        ["offload_optimizer"],
        ["offload_optimizer", "offload_param"],
    ]
    assert {(cell.ds_config["bf16"]["enabled"], cell.reference_group) for cell in cells} == {
        (False, cells[0].reference_group)
    }


def test_auto_is_filled_in_as_transformers_does(saved):
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    schedule = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    content = {
        "zero_optimization": {"stage": 3, "sub_group_size": "auto"} | dict.fromkeys(sizes, "auto"),
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        **{half: {"enabled": "auto"} for half in ("bf16", "fp16")},
    }
    config = planned(saved(content), "matrix.precision=bf16", "recipe.lr=0.5").cells[0].ds_config
    assert list(config["zero_optimization"].values()) == [3, 4096, 3686, 640]
    assert list(config["scheduler"]["params"].values()) == [0, 0.5, 2, 12]
    assert config["bf16"] == {"enabled": True}
    assert config["fp16"] == {"enabled": False}


def test_accelerates_yaml_inline_or_pointing(saved):
    inline = "mixed_precision: bf16\ndeepspeed_config: {zero_stage: 3, "
    inline += "offload_param_device: cpu, offload_optimizer_device: none}"
    saved({"zero_optimization": {"stage": 1}, "fp16": {"enabled": "auto"}}, "z1.json")
    pointing = "mixed_precision: fp16\ndeepspeed_config: {deepspeed_config_file: z1.json}"
    cells = planned(f"{saved(inline, 'a.yaml')},{saved(pointing, 'b.yaml')}").cells
    assert [cell.id for cell in cells] == ["tiny-llama-z3-offload_param-n1-bf16-a", "tiny-llama-z1-n1-fp16-b"]
    assert cells[1].ds_config["fp16"] == {"enabled": True}


def test_where_the_reference_cannot_follow_each_cell_is_its_own_control(saved):
    plan = planned(saved(CLEAN | {"optimizer": {"type": "Lion"}}), "matrix.zero_stage=1,2")
    assert [plan.controls[cell.reference_group] for cell in plan.cells] == plan.cells


def test_a_candidate_can_have_a_config_of_its_own(saved):
    first, second = (saved({"zero_optimization": {"stage": stage}}, f"{stage}.json") for stage in (2, 3))
    plan = request.read([f"baseline.ds_config={first}", f"candidate.ds_config={second}"]).plan
    specs = [workloads.of(plan).cell(stack, plan.cells[0], Evidence({})).spec for stack in ("baseline", "candidate")]
    assert [(spec["ds_config"]["zero_optimization"]["stage"], spec["global_batch"]) for spec in specs] == [
        (2, 16),
        (3, 16),
    ]
