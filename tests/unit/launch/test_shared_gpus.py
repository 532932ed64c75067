"""Several ranks on one GPU, as far as that can be told without one. tests/gpu has real runs."""

import re

import pytest

from runner.errors import UsageError
from runner.launch.local import gpus
from runner.launch.local.launcher import LocalLauncher
from runner.plan import request
from runner.report import scope
from runner.scheduler import forecast
from runner.store.folder import RunFolder
from tests.support.fake_evidence import Run


@pytest.mark.parametrize("arguments", [[], ["ranks_per_gpu=4"]])
def test_every_hpz_cell_runs_on_one_gpu(arguments):
    plan = request.read(["+sweep=hpz", *arguments], gpus=1).plan
    assert [cell.ranks for cell in plan.runnable() if not cell.as_production] == [2, 4, 2, 4]
    assert plan.ranks_per_gpu == 4


def test_a_timed_run_shares_no_gpu_unasked():
    plan = request.read(["+sweep=throughput"], gpus=1).plan
    assert {cell.ranks for cell in plan.runnable()} == {1}
    assert plan.ranks_per_gpu == 1


def test_a_command_gets_a_second_rank_on_a_gpu_only_if_it_asks():
    command = ["command=python train.py {{ds_config}}", "matrix.zero_stage=2"]
    assert [cell.ranks for cell in request.read(command, gpus=1).plan.runnable()] == [1]
    assert [cell.ranks for cell in request.read([*command, "procs_per_node=2"], gpus=1).plan.runnable()] == [2]


def test_the_plan_counts_only_the_sharing_that_its_cells_need():
    plan = request.read(["+sweep=hpz", "ranks_per_gpu=4", "procs_per_node=2"], gpus=4).plan
    assert plan.ranks_per_gpu == 1


def test_a_cell_that_does_not_fit_names_the_sharing_that_would_run_it():
    plan = request.read(["matrix.nodes=2", "procs_per_node=3", "ranks_per_gpu=2"], gpus=2).plan
    assert "ranks_per_gpu=3 or device=cpu would run it" in plan.cells[0].cannot_run


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["timing.enabled=true"], "cannot be timed"),
        (["launcher=slurm"], "needs launcher=local"),
        (["command=torchrun train.py {{ds_config}}", "command.per=node"], "runs once for each rank"),
    ],
)
def test_sharing_is_refused_where_it_cannot_work(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        request.read(["matrix.zero_stage=3", "ranks_per_gpu=2", *arguments], gpus=1)


def widest_job(monkeypatch, folder, visible, *arguments):
    """Its placement, and the GPUs that the launcher gives each of its nodes."""
    monkeypatch.setattr(gpus, "visible", lambda: visible)
    draft = forecast.draft(request.read(arguments, gpus=len(visible)), RunFolder(folder), {})
    job, _ = forecast.jobs(draft, None)[-1]
    (script,) = LocalLauncher().scripts([job])
    return job.placement, [names.split(",") for names in re.findall(r"CUDA_VISIBLE_DEVICES=(\S+)", script)]


def test_ranks_are_spread_evenly_and_each_is_a_host_of_its_own(monkeypatch, tmp_path):
    placement, nodes = widest_job(monkeypatch, tmp_path, ["5", "7"], "matrix.nodes=2", "ranks_per_gpu=3")
    ranks = [placement.rank_variables(nodes[rank // 3], rank, rank % 3) for rank in range(6)]
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["5", "7", "5", "7", "5", "7"]
    assert {rank["LOCAL_RANK"] for rank in ranks} == {"0"}
    assert len({rank["NCCL_HOSTID"] for rank in ranks}) == 6
    assert {rank["NCCL_NET"] for rank in ranks} == {"Socket"}


def test_ranks_that_each_have_a_gpu_are_left_as_they_are(monkeypatch, tmp_path):
    arguments = ("matrix.nodes=2", "procs_per_node=2", "ranks_per_gpu=2")
    placement, nodes = widest_job(monkeypatch, tmp_path, ["0", "1", "2", "3"], *arguments)
    assert nodes == [["0", "1"], ["2", "3"]]
    assert placement.rank_variables(nodes[1], 3, 1) == {}


def test_the_report_says_that_ranks_shared_a_gpu():
    run = Run("+sweep=hpz", gpus=1)
    assert "up to 4 ranks on each" in scope.sentence(run.manifest, run.evidence, [])
    assert any("shared a GPU" in line for line in scope.not_covered(run.manifest, run.verdict()))
