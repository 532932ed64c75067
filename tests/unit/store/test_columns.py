"""A long run's values are stored as columns, and read as they would be from a record for each step."""

import math
import os

import numpy as np
import pytest

from runner.protocol import records
from runner.protocol.layout import records_file
from runner.protocol.messages import Result
from runner.store.collect import read_attempt
from runner.store.folder import AttemptSpec, RunFolder

STEPS = 400


def write(root, before_the_end=lambda path: None, crashing_rank=None):
    folder = root / RunFolder(root).new_attempt("baseline", "cell", AttemptSpec("ours", [2], False, "", {}))
    with open(os.devnull, "wb") as heartbeat:  # noqa: PTH123
        for rank in range(2):
            recorder = records.Recorder(records_file(folder, rank), heartbeat.fileno())
            recorder.write("start", token="ours", rank=rank)
            for step in range(1, STEPS + 1):
                loss = math.nan if (rank, step) == (1, 7) else rank + 1 / step
                recorder.write("values", step=step, mean={"loss": loss}, squares={"norm": step}, sum={"rows": rank})
                recorder.write("values", step=step, same={"eps": 1e-8, "lr": 0.2 if rank and step > 90 else 0.1})
                recorder.write("values", step=step, most={"peak": math.inf, "time": (rank + step) % 3})
                if step % (2 + rank) == 0:
                    recorder.write("values", step=step, mean={"eval_loss": 1.0}, most={"calls": step + rank})
            before_the_end(records_file(folder, rank))
            if rank != crashing_rank:
                recorder.end()
    Result("ours", "ok" if crashing_rank is None else "crash").write(folder)
    return folder


@pytest.mark.parametrize("crashing_rank", [None, 1])
def test_columns_read_as_the_records_that_they_replace(tmp_path, monkeypatch, crashing_rank):
    folder = write(tmp_path, crashing_rank=crashing_rank)
    assert len(records_file(folder, 0).read_text().splitlines()) == 3
    monkeypatch.setattr(records, "_MOST_RECORDS_AS_TEXT", math.inf)
    from_columns, from_text = read_attempt(folder), read_attempt(write(tmp_path, crashing_rank=crashing_rank))

    assert from_columns.status == from_text.status != "lost"
    assert from_columns.checks == from_text.checks
    assert (from_columns.checks["rank_values"].step, from_columns.checks["rank_values"].broken) == (91, ("lr",))
    assert from_columns.traces.keys() == from_text.traces.keys()
    for name, trace in from_text.traces.items():
        assert from_columns.traces[name].steps == trace.steps
        np.testing.assert_array_equal(from_columns.traces[name].values, trace.values)


def test_damage_before_the_end_is_not_given_a_new_checksum(tmp_path):
    def damage(path):
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(b"1e-08"))
            file.write(b"2")

    assert read_attempt(write(tmp_path, damage)).status == "lost"
