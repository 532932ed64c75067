"""hpZ's stale shard, on the real releases that have it and fix it."""

import json
import re
import shutil
import signal
import sys

import pandas as pd
import pytest

import runner
from runner.stacks import pip_settings
from runner.stacks.installer import Installer
from tests.support.real_runs import ROOT, blocking, eventually, listening, processes_in, qualify, started, verb

pytestmark = pytest.mark.training
DOWNGRADE = ("+sweep=hpz", "baseline.deepspeed=0.18.3", "candidate.deepspeed=0.18.2")


@pytest.fixture(scope="module")
def downgrade(tmp_path_factory):
    return qualify(tmp_path_factory.mktemp("hpz") / "a $(run) é", *DOWNGRADE)


def test_exactly_the_hpz_cells_regress_at_step_1_on_one_node_and_on_two(downgrade):
    assert downgrade.status == 1
    assert downgrade.outcomes == {
        "tiny-llama-z3-n1-fp32": "pass",
        "tiny-llama-z3-n2-fp32": "pass",
        "tiny-llama-z3-hpz2-n1-fp32": "regression",
        "tiny-llama-z3-hpz2-n2-fp32": "regression",
    }
    for nodes in (1, 2):
        first = blocking(downgrade.cell(hpz=2, nodes=nodes))[0]
        assert first["stack"] == "candidate"
        assert first["signal"] == "loss"
        assert first["step"] == 1
    assert downgrade.cell(hpz=2, nodes=1)["confirmed"]
    assert downgrade.cell(hpz=1, nodes=2)["bitwise_equal"]


def test_the_verdict_leads_with_what_broke_and_names_the_fix(downgrade):
    assert downgrade.stdout.strip().startswith("NOT QUALIFIED: deepspeed 0.18.3 -> 0.18.2")
    assert "regression: Both cells with hpz>1 fail. The other 2 pass." in downgrade.stdout
    assert "Fixed in deepspeed 0.18.3" in (downgrade.out / "report.md").read_text()
    assert "\x1b" not in downgrade.stdout + downgrade.stderr


def test_the_fault_is_placed_in_the_first_gathered_weight_and_that_is_the_headline(downgrade):
    location = blocking(downgrade.cell(hpz=2, nodes=1))[0]["location"]
    assert (location["step"], location["phase"], location["module"]) == (1, "forward", "model.embed_tokens")
    assert location["ranks"] == [0, 1]
    assert "whose gathered weight differs from the loaded one" in location["summary"]
    assert downgrade.stdout.strip().splitlines()[1] == location["summary"]
    assert "python -m runner bisect +sweep=hpz" in downgrade.stdout


def test_two_ranks_and_four_train_the_same_trained_model_on_the_same_batches(downgrade):
    metrics = pd.read_parquet(downgrade.out / "metrics.parquet").query("stack == 'baseline' and measure == 'loss'")
    two, four = (metrics.query(f"task == 'tiny-llama-z3-n{nodes}-fp32'")["value"].tolist() for nodes in (1, 2))
    assert two == pytest.approx(four, rel=1e-5)
    assert len(two) == 12
    assert two[0] < 2  # random weights give ln(256), which is 5.5


def test_a_notebook_and_a_spreadsheet_read_the_run_and_an_unfinished_copy_is_marked(downgrade, tmp_path, cli):
    run = runner.load(downgrade.out)
    assert run.qualified is False
    assert run.cells.query("hpz == 2")["outcome"].tolist() == ["regression"] * 2
    assert set(run.findings["cell"]) == {name for name in downgrade.outcomes if "hpz2" in name}
    assert len(run.metrics) == len(pd.read_parquet(downgrade.out / "metrics.parquet"))
    assert "<- is right again" in cli("history", downgrade.out.parent)[1]

    copy = shutil.copytree(downgrade.out, tmp_path / "copy", ignore=shutil.ignore_patterns("*z3-n2-fp32", "report.*"))
    stored = json.loads((copy / "run.json").read_text())
    stored["stacks"][1]["label"] = "=HYPERLINK(1), é"
    (copy / "run.json").write_text(json.dumps(stored))
    assert cli("report", copy, "--csv")[0] == 1
    assert all("This run is unfinished: 2 of" in (copy / name).read_text() for name in ("report.html", "report.md"))
    assert set(pd.read_csv(copy / "cells.csv", encoding="utf-8-sig")["candidate"]) == {"'=HYPERLINK(1), é"}
    assert ",loss,1,,NaN\n" in (copy / "metrics.csv").read_text()


def test_the_same_command_runs_nothing_again_and_another_is_refused(downgrade):
    def stored():
        return {path: path.read_bytes() for path in downgrade.out.glob("attempts/**/*") if path.is_file()}

    before, verdict = stored(), (downgrade.out / "verdict.json").read_text()
    assert qualify(downgrade.out, *DOWNGRADE).status == 1
    other = qualify(downgrade.out, *DOWNGRADE, "steps=5")
    assert other.status == 2
    assert "steps is 12 there and 5 here" in other.stderr
    assert stored() == before
    assert (downgrade.out / "verdict.json").read_text() == verdict


def test_a_copied_run_is_judged_again_with_a_waiver_and_is_undecided_once_a_record_is_cut(downgrade, tmp_path, cli):
    copy = shutil.copytree(downgrade.out, tmp_path / "copy", ignore=shutil.ignore_patterns("inputs"))
    assert cli("report", copy, f"waivers={ROOT / 'conf' / 'known_issues.yaml'}")[0] == 0
    assert json.loads((copy / "verdict.json").read_text())["cells"][2]["outcome"] == "known"
    record = copy / "attempts/candidate/tiny-llama-z3-n2-fp32/1/rank-3.jsonl"
    record.write_bytes(record.read_bytes()[:-200])
    assert cli("report", copy)[0] == 3


def test_an_interrupted_run_is_undecided_leaves_no_process_and_carries_on(tmp_path):
    arguments = ["matrix.zero_stage=1,2,3", "steps=40"]
    out = tmp_path / "run"
    process = started(out, *arguments)
    eventually((out / "attempts/baseline/tiny-llama-z2-n1-fp32/1/rank-1.jsonl").exists)
    # The rendezvous store, and gloo in each of two ranks.
    assert set(eventually(lambda: len(found := listening(processes_in(out))) >= 3 and found)) == {"127.0.0.1"}
    process.send_signal(signal.SIGINT)
    assert process.wait() == 3
    assert json.loads((out / "verdict.json").read_text())["qualified"] is None
    assert eventually(lambda: not processes_in(out), seconds=5)

    assert qualify(out, *arguments).status == 0
    assert [len(list(out.glob(f"attempts/baseline/*-z{stage}-*/*"))) for stage in (1, 3)] == [1, 2]


def test_a_detached_run_is_watched_cancelled_and_finished_from_other_commands(tmp_path):
    arguments, out = ["matrix.zero_stage=1,2", "steps=40", "--detach"], tmp_path / "run"
    assert qualify(out, *arguments).status == 3
    status, said = verb("status", out)
    assert status == 3
    assert "Still at work" in said
    assert verb("cancel", out)[0] == 0
    assert eventually(lambda: not processes_in(out), seconds=5)
    assert "No job is running" in verb("status", out)[1]

    assert qualify(out, *arguments).status == 3
    assert re.search(r"tiny-llama-z2-n1-fp32/[12]: ok", verb("logs", out, "--follow")[1])  # the cancel may cost one
    status, said = verb("status", out)
    assert status == 0
    assert "2 cells: 2 pass" in said


@pytest.mark.long
def test_the_default_stack_passes_on_its_own(tmp_path):
    finished = qualify(tmp_path / "run", "+sweep=hpz")
    assert finished.status == 0
    assert list(finished.outcomes.values()) == ["pass"] * 4


@pytest.mark.slow
def test_installed_from_a_wheel_it_shows_the_fix_from_an_empty_folder(tmp_path):
    installer = Installer(pip_settings.read(), sys.executable)
    installer.build_wheel(ROOT, tmp_path)
    installer.create(tmp_path / "venv", "\n".join(installer.resolve([str(*tmp_path.glob("*.whl"))]).lines))
    (tmp_path / "empty").mkdir()
    upgrade = ("+sweep=hpz", "baseline.deepspeed=0.18.2", "candidate.deepspeed=0.18.3")
    finished = qualify("run", *upgrade, program=[tmp_path / "venv/bin/qualify"], cwd=tmp_path / "empty")
    assert finished.status == 0
    assert list(finished.outcomes.values()) == ["pass", "pass", "fixed", "fixed"]
    module = [tmp_path / "venv/bin/python", "-m", "runner"]
    assert qualify("run", *upgrade, program=module, cwd=tmp_path / "empty").status == 0
