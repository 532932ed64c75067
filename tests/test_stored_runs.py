"""A real run that the first release of format 1 stored, less its weights, logs, jobs and paths."""

import json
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
