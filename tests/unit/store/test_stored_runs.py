"""A real run that the first release of format 1 stored, less its weights, logs, jobs and paths."""

import json
import re
import shutil

import pyarrow.parquet

import runner
from tests.support.real_runs import ROOT, qualify


def test_it_opens_whole_and_is_judged_as_it_was(cli, tmp_path):
    shutil.unpack_archive(ROOT / "tests/recorded/run-format-1.tar.gz", tmp_path)

    def judged():
        cells = json.loads((tmp_path / "run/verdict.json").read_text())["cells"]
        return [
            (cell["id"], cell["outcome"], [(one["signal"], one["step"]) for one in cell["findings"]]) for cell in cells
        ]

    stored = judged()
    assert [cli(verb, "run")[0] for verb in ("report", "status", "history")] == [1, 1, 0]
    assert cli("compare", "run:baseline", "run:candidate")[0] == 1
    assert judged() == stored
    assert stored[0][1] == "regression"
    assert runner.load("run").qualified is False


def test_a_cell_that_only_the_first_of_two_runs_has_leaves_their_comparison_undecided(cli, tmp_path):
    shutil.unpack_archive(ROOT / "tests/recorded/run-format-1.tar.gz", tmp_path)
    wider = shutil.copytree(tmp_path / "run", tmp_path / "wider")
    stored = json.loads((wider / "run.json").read_text())
    (cell,) = stored["plan"]["cells"]
    stored["plan"]["cells"].append(cell | {"id": "another"})
    (wider / "run.json").write_text(json.dumps(stored))
    shutil.copytree(wider / "attempts/baseline" / cell["id"], wider / "attempts/baseline/another")
    assert cli("compare", "wider:baseline", "run:baseline")[0] == 3
    assert cli("compare", "run:baseline", "wider:baseline")[0] == 0


def test_every_stored_file_names_its_format_and_a_newer_one_is_refused(light, tmp_path, cli):
    out = qualify(tmp_path / "run", *light()).out
    assert pyarrow.parquet.read_schema(out / "metrics.parquet").metadata[b"format"] == b"1"
    not_ours = (".log", ".py", ".pyc", ".parquet")
    files = [one for one in out.rglob("*") if one.is_file() and one.stat().st_size and one.suffix not in not_ours]
    unnamed = {one.name for one in files if not re.search(r'format"?:? 1\b', one.read_text())}
    assert unnamed == {"ds_config.json"}  # which is DeepSpeed's

    attempt = "attempts/candidate/command-n1/1"
    of_the_attempt = (f"{attempt}/{name}" for name in ("task.json", "result.json", "rank-0.jsonl"))
    for name in ("run.json", "criteria.json", "jobs/1/job.json", "jobs/1/ending.json", *of_the_attempt):
        stored = (out / name).read_text()
        (out / name).write_text(stored.replace('"format": 1', '"format": 2, "new": 1', 1))
        status, _, said = cli("status", out)
        assert status == 2
        assert f"{name} has format 2, and this release reads up to 1. Upgrade" in said
        (out / name).write_text(stored)


def test_an_unfinished_run_does_not_load_as_qualified(light, tmp_path):
    out = qualify(tmp_path / "run", *light()).out
    assert runner.load(out).qualified is True
    shutil.rmtree(out / "attempts/candidate/survey")
    assert runner.load(out).qualified is None


def test_two_logs_that_the_first_release_compared_open_as_logs(cli, tmp_path):
    shutil.unpack_archive(ROOT / "tests/recorded/compared-logs-format-1.tar.gz", tmp_path)
    status, printed, _ = cli("report", "run")
    assert status == 1
    assert "Scope: two logs" in printed
    assert "Loss is 1.2x the baseline from step 5" in printed
    assert "Noise was measured on 1 repeat" in printed
