import json
import math
import os

import pytest

from runner.errors import UsageError
from runner.protocol.layout import records_file
from runner.protocol.messages import Result
from runner.protocol.records import Recorder
from runner.store.collect import read_attempt
from runner.store.folder import AttemptSpec, RunFolder
from tests.support.fake_evidence import Run


@pytest.fixture
def folder(tmp_path):
    run = RunFolder(tmp_path)
    folder = tmp_path / run.new_attempt("baseline", "cell", AttemptSpec("ours", [2], False, "", {}))
    with open(os.devnull, "wb") as heartbeat:  # noqa: PTH123
        for rank, (loss, squares, lr) in enumerate([(1.0, 9.0, 0.1), (3.0, 16.0, 0.2)]):
            recorder = Recorder(records_file(folder, rank), heartbeat.fileno())
            recorder.write("start", token="ours", rank=rank)
            recorder.write("values", step=1, mean={"loss": loss}, squares={"norm": squares}, same={"lr": 0.1})
            recorder.write("values", step=2, mean={"loss": math.nan if rank else 1.0}, same={"lr": lr})
            recorder.write("tensors", measure="update", step=2, tensors={f"t{rank}": [1.0, math.inf]})
            recorder.write("checksums", step=2, tensors={"t0": 5, "t1": rank})
            recorder.end()
    Result("ours", "ok").write(folder)
    return folder


def test_ranks_are_merged_and_one_ranks_nan_is_not_averaged_away(folder):
    attempt = read_attempt(folder)
    assert attempt.status == "ok"
    assert attempt.series("loss")[1] == 2.0
    assert attempt.series("norm") == {1: 5.0}
    assert math.isnan(attempt.series("loss")[2])
    assert attempt.traces["update"].values.tolist() == [[[1.0, math.inf], [1.0, math.inf]]]


def test_ranks_that_disagree_are_noticed(folder):
    checks = read_attempt(folder).checks
    assert checks["rank_values"].step == 2
    assert checks["rank_values"].broken == ("lr",)
    assert checks["replicas"].broken == ("t1",)


@pytest.mark.parametrize(("failed_on", "status"), [([0], "worker_fault"), ([0, 1], "crash")])
def test_a_crash_after_a_probe_failed_on_some_ranks_is_ours(folder, failed_on, status):
    for rank in failed_on:
        lines = records_file(folder, rank).read_text().splitlines(True)[:-1]
        records_file(folder, rank).write_text("".join(lines) + '{"kind": "probe_failed", "probe": "p", "reason": ""}\n')
    Result("ours", "crash").write(folder)
    assert read_attempt(folder).status == status


def edit(path, change):
    path.write_text(change(path.read_text()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "result.json").unlink(),
        lambda folder: (folder / "rank-1.jsonl").unlink(),
        lambda folder: edit(folder / "rank-1.jsonl", lambda text: text[:-5]),
        lambda folder: edit(folder / "rank-1.jsonl", lambda text: text.replace('"ours"', '"theirs"')),
        lambda folder: edit(folder / "rank-1.jsonl", lambda text: text.replace('"step": 2', '"st\0')),
        lambda folder: edit(folder / "rank-1.jsonl", lambda text: "".join(text.splitlines(True)[::5])),
        lambda folder: edit(folder / "rank-1.jsonl", lambda text: (folder / "rank-0.jsonl").read_text()),
        lambda folder: edit(folder / "result.json", lambda text: text.replace('"ours"', '"theirs"')),
        lambda folder: edit(folder / "result.json", lambda text: text[:20]),
        lambda folder: edit(folder / "rank-1.jsonl", lambda text: text.replace("3.0", "1.0")),
        lambda folder: edit(folder / "rank-1.jsonl", lambda text: "[]\n"),
        lambda folder: edit(folder / "task.json", lambda text: "null"),
    ],
)
def test_missing_cut_or_foreign_records_make_an_attempt_lost(folder, damage):
    damage(folder)
    assert read_attempt(folder).status == "lost"


def test_a_run_of_a_newer_format_is_refused_clearly(tmp_path):
    run = RunFolder(tmp_path)
    run.begin(Run().manifest)
    assert run.manifest() == Run().manifest
    edit(tmp_path / "run.json", lambda text: json.dumps(json.loads(text) | {"format": 2}))
    with pytest.raises(UsageError, match="has format 2, and this release reads up to 1"):
        run.manifest()


def test_a_second_controller_is_refused(tmp_path):
    with RunFolder(tmp_path).owned(), pytest.raises(UsageError, match="Another command"), RunFolder(tmp_path).owned():
        pass
