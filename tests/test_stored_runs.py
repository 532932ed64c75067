"""A real run that the first release of format 1 stored, less its weights, logs, jobs and paths."""

import json
import shutil
import tarfile

import runner
from tests.real import ROOT


def test_it_opens_whole_and_is_judged_as_it_was(cli, tmp_path):
    with tarfile.open(ROOT / "tests/recorded/run-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")

    def judged():
        cells = json.loads((tmp_path / "run/verdict.json").read_text())["cells"]
        return [
            (cell["id"], cell["outcome"], [(one["signal"], one["step"]) for one in cell["findings"]]) for cell in cells
        ]

    stored = judged()
    assert [cli(verb, "run")[0] for verb in ("report", "status", "history")] == [1, 1, 0]
    assert cli("compare", "run:baseline", "run:candidate")[0] == 1
    assert (judged(), stored[0][1], runner.load("run").qualified) == (stored, "regression", False)


def test_a_cell_that_only_the_first_of_two_runs_has_leaves_their_comparison_undecided(cli, tmp_path):
    with tarfile.open(ROOT / "tests/recorded/run-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    wider = shutil.copytree(tmp_path / "run", tmp_path / "wider")
    stored = json.loads((wider / "run.json").read_text())
    (cell,) = stored["plan"]["cells"]
    stored["plan"]["cells"].append(cell | {"id": "another"})
    (wider / "run.json").write_text(json.dumps(stored))
    shutil.copytree(wider / "attempts/baseline" / cell["id"], wider / "attempts/baseline/another")
    assert cli("compare", "wider:baseline", "run:baseline")[0] == 3
    assert cli("compare", "run:baseline", "wider:baseline")[0] == 0
