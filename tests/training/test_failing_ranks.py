"""One rank of the second node raises, hangs or dies, each in a cell of its own, between healthy cells."""

import pytest

from tests.support.real_runs import with_faults

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    matrix = ("paired=[{zero_stage:[1,2,3,3,0],hpz:[1,1,1,2,1]}]", "matrix.nodes=2", "procs_per_node=1", "steps=8")
    matrix += ("timeouts.step=10", "baseline.env.HF_TOKEN=hf_never_to_be_seen", "confirm=false")
    return with_faults(tmp_path_factory.mktemp("ranks"), "one_rank_fails_by_stage", *matrix, side="baseline")


def test_each_failure_ends_its_own_cell_alone(run):
    assert run.status == 1
    assert list(run.outcomes.values()) == ["fail", "fail", "fail", "fail", "pass"]


def test_a_crash_keeps_the_traceback_of_the_rank_that_failed_first(run):
    (finding,) = run.cell(zero_stage=1)["findings"]
    assert finding["signal"] == "crash"
    assert finding["step"] == 3
    assert "first on rank 1: RuntimeError: planted" in finding["summary"]
    assert "in one_rank_fails_by_stage" in finding["traceback"]


def test_a_hang_keeps_every_ranks_stack(run):
    (finding,) = run.cell(zero_stage=2)["findings"]
    waiting, sleeping = finding["traceback"].split("Rank 1:")
    assert finding["signal"] == "hang"
    assert finding["step"] == 3
    assert "in backward" in waiting
    assert "in one_rank_fails_by_stage" in sleeping


def test_a_segmentation_fault_is_a_crash_with_a_stack(run):
    (finding,) = run.cell(zero_stage=3, hpz=1)["findings"]
    assert finding["signal"] == "crash"
    assert "rank 1: the process was ended by signal 11" in finding["summary"]
    assert "in string_at" in finding["traceback"]


def test_an_abort_is_a_crash_with_its_reason_and_a_stack(run):
    (finding,) = run.cell(hpz=2)["findings"]
    assert finding["signal"] == "crash"
    assert "rank 1: the process was ended by signal 6" in finding["summary"]
    assert "what():  planted in C++" in finding["traceback"]
    assert "in one_rank_fails_by_stage" in finding["traceback"]


def test_a_token_that_a_library_prints_is_blotted_out(run):
    assert "`backward` with ****" in run.cell(zero_stage=1)["findings"][0]["summary"]
    stored = b"".join(path.read_bytes() for path in run.out.rglob("*") if path.is_file())
    assert b"never_to_be_seen" not in stored + (run.stdout + run.stderr).encode()


def test_the_log_of_a_rank_that_prints_gigabytes_keeps_its_two_ends(run):
    log = (run.out / "attempts/baseline" / run.cell(zero_stage=0)["id"] / "1/rank-1.log").read_bytes()
    head, cut, tail = log.partition(b"has cut out a part of this log")
    assert (len(log) <= 2**26, bool(cut), b"flood" in head, b"flood" in tail) == (True,) * 4
