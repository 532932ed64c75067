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
        (["command=HF_TOKEN=abc train"], "HF_TOKEN is set where"),
    ],
)
def test_what_would_test_nothing_is_refused(arguments, cause):
    with pytest.raises(UsageError) as raised:
        request.read(arguments)
    assert cause in str(raised.value)
