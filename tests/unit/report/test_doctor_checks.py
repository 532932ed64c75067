"""Which check `doctor` blames, where the ranks did not get equally far."""

import os
from types import SimpleNamespace

import pytest

from runner.protocol.layout import records_file, started_file
from runner.protocol.messages import Result
from runner.protocol.records import Recorder
from runner.report import doctor_checks
from runner.store.collect import read_attempt
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.job_exit import JobExit
from runner.worker import network

STAGES = {"runtime": "importing the stack", "devices": "using its device", "all-reduce": "running an all-reduce"}


@pytest.mark.parametrize("failing_rank", [0, 1])
@pytest.mark.parametrize("others_at", STAGES)
@pytest.mark.parametrize("fails_at", STAGES)
def test_the_check_of_the_rank_that_failed_is_blamed(tmp_path, fails_at, others_at, failing_rank):
    folder = tmp_path / RunFolder(tmp_path).new_attempt("baseline", "doctor", AttemptSpec("ours", [2], False, "", {}))
    with open(os.devnull, "wb") as heartbeat:  # noqa: PTH123
        for rank in (0, 1):
            reached = fails_at if rank == failing_rank else others_at
            recorder = Recorder(records_file(folder, rank), heartbeat.fileno())
            recorder.write("start", token="ours", rank=rank)
            if reached == "all-reduce":
                recorder.write("facts", device="CPU", memory_bytes=1)
            recorder.write("facts", doing=STAGES[reached])
    Result("ours", "crash", "it broke", failing_rank).write(folder)
    job = SimpleNamespace(folder=tmp_path, root=tmp_path, nodes=2)
    job_step = SimpleNamespace(step_file=tmp_path / "turn-1.json", container=None)
    started_file(job_step.step_file).touch()
    checks = doctor_checks.checks(job, job_step, JobExit(cause="finished"), read_attempt(folder))
    assert [check.name for check in checks if not check.passed] == [fails_at]


@pytest.mark.parametrize(("port_state", "passes"), [("4: ACTIVE", False), ("1: DOWN", True)])
def test_sockets_fail_where_the_node_has_rdma_that_the_container_was_not_given(
    tmp_path, monkeypatch, port_state, passes
):
    (tmp_path / "sys/mlx5_0/ports/1").mkdir(parents=True)
    (tmp_path / "sys/mlx5_0/ports/1/state").write_text(port_state)
    monkeypatch.setattr(network, "_RDMA_ADAPTERS", tmp_path / "sys", raising=False)
    monkeypatch.setattr(network, "_RDMA_DEVICES", tmp_path / "dev")
    facts = network.describe() | {"backend": "nccl", "transports": ["Socket"]}
    assert doctor_checks.transport(facts, nodes=2).passed == passes
    assert doctor_checks.transport(facts, nodes=1).passed


def test_rccls_log_is_read_like_nccls():
    log = "RCCL version : 2.22.3-HEAD:7d8d67c\nn1:7:9 [0] NCCL INFO Using network IB\n"
    assert network.read_log(log) == ("IB", "2.22.3-HEAD:7d8d67c")
