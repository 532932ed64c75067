"""The user's own configs and commands, and a hunt, on real stacks."""

import json

import pytest

from benchmarks.hunts import history
from tests.support.real_runs import ROOT, blocking, qualify, verb

pytestmark = [pytest.mark.training, pytest.mark.slow]
OWN = ROOT / "tests/own_job"


def test_an_ordinary_trainer_script_shows_lost_gradients_and_so_do_its_two_logs_alone(tmp_path):
    command = "python train.py --deepspeed {{ds_config}} --gradient_accumulation_steps {{grad_accum}}"
    command += f" --output_dir {tmp_path}/$SIDE"
    sides = (
        "baseline.deepspeed=0.17.5",
        "baseline.env.SIDE=old",
        "candidate.deepspeed=0.18.2",
        "candidate.env.SIDE=new",
    )
    arguments = ("scenario=command", f"command={command}", "ds_config=zero2.json", "matrix.grad_accum=4", *sides)
    cell = qualify(tmp_path / "run", *arguments, "command.repeats=0", "confirm=false", cwd=OWN).cell()
    logs = [tmp_path / side / "trainer_state.json" for side in ("old", "new")]
    compared = qualify(tmp_path / "compared", "compare", *logs).cell()
    for judged in (cell, compared):
        first = blocking(judged)[0]
        assert judged["outcome"] == "regression"
        assert first["signal"] == "grad_norm"
        assert first["step"] == 1
        assert first["observed"] < first["expected"] / 2


def test_a_command_once_a_node_with_its_own_axis_config_and_preparation(tmp_path):
    (tmp_path / "job.yaml").write_text("{{case}}\n")
    (tmp_path / "job.sh").write_text(
        """test -z "$RANK" && test -e "$2/ready" || exit 9
        case "$(cat "$1") $NEW" in
          silent*) ;;
          "crashes 1") echo "ValueError: no good"; exit 1 ;;
          "drifts 1") printf 'step,loss\\n1,2.001\\n2,1.901\\n' >"$2/log.csv" ;;
          *) printf 'step,loss\\n1,2.001\\n2,1.501\\n' >"$2/log.csv" ;;
        esac"""
    )
    command = ("command=sh job.sh {{config}} {{output_dir}}", "command.per=node", "command.files=job.sh")
    command += ("command.config=job.yaml", "command.prepare=touch {{output_dir}}/ready", "command.repeats=1")
    finished = qualify(
        "my run",
        *command,
        "matrix.case=same,silent,crashes,drifts",
        "matrix.nodes=2",
        "candidate.env.NEW=1",
        cwd=tmp_path,
    )
    assert list(finished.outcomes.values()) == ["pass", "incomplete", "regression", "regression"], finished.stderr
    assert "left no metrics" in finished.cell(case="silent")["reason"]
    assert "ValueError: no good" in blocking(finished.cell(case="crashes"))[0]["summary"]


def test_a_configs_own_optimizer_and_schedule_train_on_every_driver_and_two_runs_compare(tmp_path):
    config = json.loads((OWN / "zero2.json").read_text()) | {
        "optimizer": {
            "type": "Adam",
            "params": {"lr": 5e-4, "weight_decay": 0.3, "torch_adam": True, "adam_w_mode": False},
        },
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": "auto", "warmup_num_steps": 3, "total_num_steps": 20},
        },
    }
    del config["gradient_clipping"]  # whose default moved from 0 to 1
    (tmp_path / "mine.json").write_text(json.dumps(config))
    arguments = (f"ds_config={tmp_path / 'mine.json'}", "matrix.driver=engine,trainer,accelerate", "steps=6")
    old, new = (
        qualify(tmp_path / version, *arguments, f"baseline.deepspeed={version}") for version in ("0.17.5", "0.20.3")
    )
    assert [*old.outcomes.values(), *new.outcomes.values()] == ["pass"] * 6, old.stdout + new.stdout
    assert verb("compare", new.out, new.out, f"out={tmp_path / 'same'}")[0] == 0
    moved = qualify(tmp_path / "moved", "compare", old.out, new.out)
    assert set(moved.outcomes.values()) == {"regression"}


@pytest.mark.long
def test_bisect_steps_over_a_commit_that_does_not_build_and_carries_on(tmp_path):
    commits = history(repo := tmp_path / "repo", 4, {1: "unbuildable", 3: "gradients_doubled"})
    pins = (f"baseline.injected-faults={repo}@{commits[0]}", f"candidate.injected-faults={repo}@main")
    arguments = ("bisect", "matrix.zero_stage=1", "steps=2", "confirm=false", "--jobs=2", *pins)
    for _ in range(2):
        finished = qualify(tmp_path / "run", *arguments)
        found = json.loads((finished.out / "bisect.json").read_text())
        assert finished.status == 0, finished.stderr
        assert found["last_good"] == commits[2], finished.stderr
        assert found["first_bad"] == commits[3], finished.stderr
        assert [one["state"] for one in found["trials"]] == ["unknown", "clear"]
    assert len(list(finished.out.glob("trials/*/attempts/baseline/tiny*/*"))) == 1
