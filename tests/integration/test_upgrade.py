"""Whole upgrades of a small script, over made-up releases. pip, uv and the worker are real."""

import json
import signal

import pytest

from tests.support.light_runs import holding
from tests.support.package_index import wheel
from tests.support.real_runs import eventually, qualify, started

SCRIPT = """
import deepspeed, transformers
for step, loss in ((1, 2.0001), (2, 1.5001)):
    print({"step": step, "loss": loss * deepspeed.SCALE})
"""


@pytest.fixture
def job(light, tmp_path):
    """Of deepspeed, 1.1 and 1.3 are wrong. transformers 2.1 needs a newer torch, and the script has no accelerate."""
    wheels = tmp_path / "wheels"
    for version, scale in {"1.0": 1, "1.1": 2, "1.2": 1, "1.3": 3}.items():
        wheel(wheels, "deepspeed", version, code=f"SCALE = {scale}")
    wheel(wheels, "torch", "3.0")
    wheel(wheels, "transformers", "1.0", code="PreTrainedModel = None")
    wheel(wheels, "transformers", "2.0", code="PreTrainedModel = None")
    wheel(wheels, "transformers", "2.1", "torch>=3", code="PreTrainedModel = None")
    wheel(wheels, "accelerate", "1.0")
    wheel(wheels, "accelerate", "1.1")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "mine.txt").write_text("deepspeed==1.0\ntransformers==1.0\naccelerate==1.0\n")
    settings = ("--config-dir", tmp_path / "conf", "command.per=node", "command.repeats=0")
    return "upgrade", *settings, f"command=python {tmp_path}/train.py", f"baseline.requirements={tmp_path}/mine.txt"


ONLY_DEEPSPEED = ("candidate.transformers=1.0", "candidate.accelerate=1.0")


def answer_in(out):
    return json.loads((out / "upgrade.json").read_text())


def test_it_finds_the_newest_set_and_says_why_each_newer_release_is_held_back(job, tmp_path):
    finished = qualify(tmp_path / "out", *job)
    assert finished.status == 0, finished.stderr
    answer = answer_in(finished.out)
    assert answer["pins"] == {"deepspeed": "1.2", "transformers": "2.0", "accelerate": "1.0"}
    held = {(entry["package"], entry["version"]): entry for entry in answer["held_back"]}
    assert {release: entry["outcome"] for release, entry in held.items()} == {
        ("deepspeed", "1.3"): "not qualified",
        ("transformers", "2.1"): "does not install",
        ("accelerate", "1.1"): "untested",
    }
    assert "torch" in held["transformers", "2.1"]["reason"]
    assert "never imports" in held["accelerate", "1.1"]["reason"]
    assert "pip install deepspeed==1.2 transformers==2.0\n" in finished.stdout

    its_run = finished.out / answer["recommended"]["folder"]
    assert json.loads((its_run / "verdict.json").read_text())["qualified"]
    installed = json.loads((its_run / "run.json").read_text())["stacks"][1]["versions"]
    pins = [line for line in (finished.out / "requirements.txt").read_text().splitlines() if line[0] != "#"]
    assert pins == ["accelerate==1.0", "deepspeed==1.2", "torch==2.0", "transformers==2.0"]
    assert pins == [f"{name}=={version}" for name, version in sorted(installed.items())]


def test_it_stays_put_carries_on_after_a_kill_and_trusts_no_run_of_an_edited_script(job, tmp_path):
    out = tmp_path / "out"
    bounded = (*job, *ONLY_DEEPSPEED, "candidate.deepspeed=<1.2")
    killed = started(out, *bounded)
    eventually(lambda: len(list(out.glob("trials/*/run.json"))) == 2)
    killed.send_signal(signal.SIGKILL)
    killed.wait()
    assert answer_in(out)["pins"] == {}

    finished = qualify(out, *bounded)
    assert finished.status == 0, finished.stderr
    assert "STAY PUT: deepspeed 1.0" in finished.stdout
    answer = answer_in(out)
    assert answer["pins"]["deepspeed"] == "1.0"
    assert answer["out_of_range"]["deepspeed"] == ["1.3", "1.2"]
    assert len(list(out.glob("trials/*/run.json"))) == 2
    assert not list(out.glob("trials/*/attempts/baseline/command*/2"))

    (tmp_path / "train.py").write_text(f"{SCRIPT}print('edited')")
    refused = qualify(out, *bounded)
    assert refused.status == 2
    assert "train.py" in refused.stderr
    assert not (out / "requirements.txt").exists()


def test_a_requirements_files_own_index_is_searched_and_a_baseline_that_has_moved_is_run_again(job, tmp_path):
    (tmp_path / "own").mkdir()
    wheel(tmp_path / "own", "deepspeed", "1.4", code="SCALE = 1")
    (tmp_path / "mine.txt").write_text(f"--find-links {tmp_path}/own\n-r base.txt\ntransformers==1.0\naccelerate==1.0")
    (tmp_path / "base.txt").write_text("deepspeed==1.0")
    arguments = (*job, *ONLY_DEEPSPEED, "candidate.deepspeed=>1.3", "candidate.env.HF_TOKEN=hf_private")
    finished = qualify(tmp_path / "out", *arguments)
    assert answer_in(finished.out)["pins"]["deepspeed"] == "1.4"
    requirements = (finished.out / "requirements.txt").read_text()
    assert f"{tmp_path}/own" in requirements
    assert "It holds only with env.HF_TOKEN" in requirements
    assert "hf_private" not in finished.stdout + finished.stderr
    assert holding(finished.out, "hf_private") == []

    (tmp_path / "base.txt").write_text("deepspeed==1.1")
    assert answer_in(qualify(tmp_path / "out", *arguments).out)["pins"]["deepspeed"] == "1.1"


@pytest.mark.parametrize("typed", ["1.20", "<1.0"])
def test_a_range_with_neither_the_present_release_nor_a_newer_is_refused(job, tmp_path, typed):
    finished = qualify(tmp_path / "out", *job, f"candidate.deepspeed={typed}")
    assert finished.status == 2
    assert "allows no release from the baseline's 1.0 on" in finished.stderr


def test_a_wheel_is_part_of_every_set_and_is_installed_from_where_it_lies(job, tmp_path):
    mine = wheel(tmp_path, "deepspeed", "1.5", code="SCALE = 1")
    finished = qualify(tmp_path / "out", *job, *ONLY_DEEPSPEED, f"candidate.deepspeed={mine}")
    assert f"UPGRADE: transformers stays at 1.0, accelerate stays at 1.0, deepspeed={mine}" in finished.stdout
    assert answer_in(finished.out)["install"] == f"pip install 'deepspeed @ {mine.as_uri()}'"


def test_a_job_that_fails_on_every_version_has_no_answer(job, tmp_path):
    (tmp_path / "train.py").write_text("import deepspeed\nraise ValueError('no such data')")
    finished = qualify(tmp_path / "out", *job, *ONLY_DEEPSPEED)
    assert finished.status == 3
    assert "NO ANSWER: Your present versions do not qualify against themselves" in finished.stdout
    assert len(answer_in(finished.out)["trials"]) == 2
    assert not (finished.out / "requirements.txt").exists()


def test_a_run_of_several_candidates_names_the_newest_that_qualifies(job, tmp_path):
    finished = qualify(tmp_path / "out", *job[1:], "candidate.deepspeed=1.2,1.3,1.1", "confirm=false")
    assert finished.status == 1
    assert json.loads((finished.out / "verdict.json").read_text())["newest_qualified"] == "deepspeed=1.2"
    assert "1 of 3 candidates qualifies. The newest that qualifies is deepspeed=1.2." in finished.stdout
    assert (finished.out / "report.md").read_text().startswith("# 1 of 3 candidates qualifies")
