"""Planning the user's own command, and filling it in."""

import json
import subprocess

import pytest
import yaml

from runner.errors import UsageError
from runner.plan import request
from runner.protocol import templates

AWKWARD = ["a b", "it's", 'say "hi"', "$(echo x) `y`", "é: #1", "back\\slash"]


@pytest.mark.parametrize("value", AWKWARD)
def test_a_value_stays_one_piece_of_text(value):
    line = templates.fill("""printf '%s|' {{v}} "{{ v }}/x" '{{v}}' '\\{{v}}'""", {"v": value}, templates.for_a_shell)
    assert (
        subprocess.run(line, shell=True, capture_output=True, text=True).stdout
        == f"{value}|{value}/x|{value}|{{{{v}}}}|"
    )
    filled = templates.fill("""a: {{v}}\nb: "{{v}}"\nc: '{{v}}'""", {"v": value}, templates.for_yaml_or_json)
    assert yaml.safe_load(filled) == dict.fromkeys("abc", value)
    assert json.loads(templates.fill('{"a": "{{v}}"}', {"v": value}, templates.for_yaml_or_json)) == {"a": value}


def test_cells_that_must_agree_share_a_control_which_is_one_of_them():
    plan = request.read(["command=train {{ds_config}} {{lr}}", "matrix.lr=1e-4,0.5", "matrix.zero_stage=1,2"]).plan
    assert [(cell.axes["zero_stage"], cell.axes["lr"]) for cell in plan.cells] == [
        (1, "1e-4"),
        (1, "0.5"),
        (2, "1e-4"),
        (2, "0.5"),
    ]
    assert list(plan.cells_used_as_controls().values()) == [cell.id for cell in plan.cells[2:]]


def test_auto_is_left_to_the_script(tmp_path):
    (tmp_path / "a.json").write_text('{"bf16": {"enabled": "auto"}, "train_batch_size": "auto"}')
    plan = request.read(["command=train {{ds_config}}", f"ds_config={tmp_path / 'a.json'}", "matrix.grad_accum=4"]).plan
    assert plan.cells[0].ds_config == {
        "bf16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "zero_optimization": {"stage": 0},
        "gradient_accumulation_steps": 4,
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scenario=command"], "needs a command"),
        (["command=train", "matrix.zero_stage=1,2"], "zero_stage never reaches the job"),
        (["command=train {{ds_config}}", "matrix.lr=1,2"], "lr never reaches the job"),
        (["command=train {{ds_config}}", "matrix.driver=trainer"], "driver never reaches the job"),
        (["command=train # {{ds_config}}", "matrix.hpz=1,2"], "hpz never reaches the job"),
        (["command=train {{output_dri}}"], "Did you mean output_dir?"),
        (["command=train", "command.pattern=loss (\\S+)"], "no group named loss"),
        (["command=train", "command.files=gone.py"], "does not exist"),
        (["command=train", "command.per=gpu"], "'rank' or 'node'"),
        (["command=train", "command.resume=train --resume"], "checkpoint of the step {{resume_step}}"),
        (["command=train", "command.probes=false", "timing.enabled=true"], "timing.enabled needs the probes"),
        (["command=train {{accelerate_config}}"], "needs accelerate's YAML"),
        (["command=accelerate launch --config_file ddp.yaml a.py", "matrix.hpz=2"], "distributed_type: DEEPSPEED"),
        (["command=HF_TOKEN=abc train"], "HF_TOKEN is set where"),
    ],
)
def test_what_would_test_nothing_is_refused(arguments, cause):
    with pytest.raises(UsageError) as raised:
        request.read(arguments)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("line", "per"),
    [
        ("python train.py --deepspeed ds.json", "rank"),
        ("pip show deepspeed ; python train.py # or torchrun train.py", "rank"),
        ("torchrun --nproc-per-node 8 train.py", "node"),
        ("cd job && NCCL_DEBUG=INFO deepspeed train.py", "node"),
        ("python -m torch.distributed.run train.py", "node"),
        ("accelerate launch train.py", "node"),
        ("llamafactory-cli train sft.yaml", "node"),
        ("sh launch.sh", "node"),
    ],
)
def test_a_command_that_starts_its_own_ranks_runs_once_a_node(line, per, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launch.sh").write_text("set -e\ndeepspeed --num_gpus 8 train.py\n")
    assert request.read([f"command={line}"]).plan.command.per == per
    assert request.read([f"command={line}", "command.per=rank"]).plan.command.per == "rank"


def test_a_command_is_cut_short_only_where_steps_is_set(config_dir):
    assert not request.read(["command=train"]).plan.command.cut_short
    assert request.read(["command=train", "steps=12"]).plan.command.cut_short
    folder = config_dir(sweep__mine="steps: 12\ncommand: train")
    assert request.read(["+sweep=mine"], [folder]).plan.command.cut_short


@pytest.fixture
def accelerate_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inline = {"zero_stage": 3, "zero3_init_flag": True, "offload_optimizer_device": "cpu"}
    content = {"distributed_type": "DEEPSPEED", "mixed_precision": "bf16", "deepspeed_config": inline}
    (tmp_path / "my job.yaml").write_text(yaml.safe_dump(content))


@pytest.mark.parametrize(
    "arguments",
    [
        ["command=accelerate launch --config_file 'my job.yaml' train.py"],
        ["command=accelerate launch --config_file='my job.yaml' train.py", "ds_config=my job.yaml"],
        ["command=accelerate launch --config_file {{ds_config}} train.py", "ds_config=my job.yaml"],
    ],
)
def test_each_cell_gets_its_version_of_the_users_accelerate_config(accelerate_yaml, arguments):
    plan = request.read([*arguments, "matrix.zero_stage=2,3", "matrix.offload=none"]).plan
    assert "{{accelerate_config}} train.py" in plan.command.run
    assert [cell.accelerate_config["deepspeed_config"] for cell in plan.cells] == [
        {"zero_stage": stage, "zero3_init_flag": True} for stage in (2, 3)
    ]
    assert {cell.accelerate_config["mixed_precision"] for cell in plan.cells} == {"bf16"}


def test_an_accelerate_config_that_no_axis_changes_is_run_as_it_is(accelerate_yaml):
    line = "accelerate launch --config_file 'my job.yaml' train.py"
    assert request.read([f"command={line}"]).plan.command.run == line


def test_an_axis_that_accelerate_cannot_set_inline_is_refused(accelerate_yaml):
    with pytest.raises(UsageError, match="name that in it as deepspeed_config_file"):
        request.read(["command=accelerate launch --config_file 'my job.yaml' train.py", "matrix.hpz=2"])
