"""A real run that the first release of format 1 stored, less its weights, logs, jobs and paths."""

import json
import shutil

import runner
from tests.support.real_runs import ROOT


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


def test_two_logs_that_the_first_release_compared_open_as_logs(cli, tmp_path):
    shutil.unpack_archive(ROOT / "tests/recorded/compared-logs-format-1.tar.gz", tmp_path)
    status, printed, _ = cli("report", "run")
    assert status == 1
    assert "Scope: two logs" in printed
    assert "Loss is 1.2x the baseline from step 5" in printed
    assert "from 1 repeat of the baseline" in printed
