"""Real training on a real Slurm, in images that the product built."""

import json
import signal
import time

import pandas as pd
import pytest

from tests.support.labs import ACROSS_NODES, causes, finished_cells, queue, results, sh
from tests.support.real_runs import blocking, eventually, qualify, started, verb

pytestmark = pytest.mark.cluster
EITHER_WAY = pytest.mark.parametrize("slurm", ["accounting", "no-accounting"], indirect=True)


@pytest.mark.parametrize("slurm", [pytest.param("accounting", marks=pytest.mark.smoke), "no-accounting"], indirect=True)
def test_bug_a_is_caught_across_two_nodes_in_pinned_images_with_the_local_verdict(
    bug_a_locally, images, slurm, containers, tmp_path, monkeypatch
):
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    arguments = (*ACROSS_NODES, "launcher=slurm", *containers.site["builds"], "baseline.env.HF_TOKEN=hf_plantedplanted")
    out = tmp_path / "run"
    detached = qualify(out, *arguments, "--detach")
    assert detached.status == 3, detached.stderr
    assert f"cancel {out}" in detached.stderr, detached.stderr
    assert "Still at work" in verb("status", out)[1]
    assert "attempts/candidate/tiny-llama-z3-hpz2-n2-fp32/1: ok" in verb("logs", out, "--follow")[1]
    eventually(lambda: not queue("--states=all", "--partition=main"))  # as days later, when Slurm has forgotten them
    status, output = verb("status", out)
    assert status == 1, output
    assert "NOT QUALIFIED" in output, output
    assert set(causes(out)) == {"finished"}, output

    finished = qualify(out, *arguments)
    assert finished.status == bug_a_locally.status
    assert finished.outcomes == bug_a_locally.outcomes
    assert list(finished.outcomes.values()) == ["pass", "pass", "regression", "regression"]
    assert finished.cell(hpz=2, nodes=1)["confirmed"]
    first = blocking(finished.cell(hpz=2, nodes=2))[0]
    assert first["signal"] == "loss"
    assert first["step"] == 1
    for stack in ("baseline", "candidate"):
        records = sorted(out.glob(f"attempts/{stack}/tiny-llama-z3-hpz2-n2-fp32/1/rank-*.jsonl"))
        assert [json.loads(path.read_text().partition("\n")[0])["host"] for path in records] == ["n1", "n1", "n2", "n2"]
    job_steps = [job_step for path in out.glob("jobs/*/job.json") for job_step in json.loads(path.read_text())["turns"]]
    assert {(job_step["container"]["runtime"], job_step["python"][:11]) for job_step in job_steps} == {
        ("apptainer", "/opt/stack/")
    }
    assert [stack["image"] for stack in json.loads((out / "run.json").read_text())["stacks"]] == images
    assert all(image in (out / "report.md").read_text() for image in images)
    assert not [path for path in out.rglob("*") if path.is_file() and b"hf_planted" in path.read_bytes()]


@EITHER_WAY
def test_a_killed_node_a_requeue_a_cancelled_job_and_a_killed_controller_lose_no_cell_and_repeat_none(
    images, slurm, containers, tmp_path
):
    matrix = ("matrix.zero_stage=1,2,3", "matrix.attention=sdpa,eager", "matrix.checkpointing=none,non_reentrant")
    arguments = (*matrix, "matrix.nodes=2", "procs_per_node=1", "steps=24", "launcher=slurm", "tries=4")
    arguments += (*containers.site["runs"], f"baseline.image={images[0]}")
    out, kept = tmp_path / "run", {}

    def in_the_middle_of_a_cell():
        """Returns the job's id, once it has finished one more cell and begun another."""
        before = len(finished_cells(out))
        eventually(lambda: len(finished_cells(out)) > before)
        time.sleep(0.3)
        kept.update(
            {folder: (folder / "rank-1.jsonl").read_bytes() for folder in finished_cells(out) if folder not in kept}
        )
        return queue("--states=running")[-1]

    controller = started(out, *arguments)
    job = in_the_middle_of_a_cell()
    slurm.do("kill-node", "n2")
    eventually(lambda: job not in queue("--states=running"))
    slurm.do("start-node", "n2")
    sh("scontrol", "requeue", in_the_middle_of_a_cell())
    eventually(lambda: not queue("--states=running"))
    sh("scancel", in_the_middle_of_a_cell())
    eventually(lambda: "cancelled" in causes(out))
    job = in_the_middle_of_a_cell()
    controller.kill()
    controller.wait()
    assert job in queue()

    finished = qualify(out, *arguments)
    assert finished.status == 0, finished.stderr
    assert list(finished.outcomes.values()) == ["pass"] * 12, finished.stderr
    assert sorted(folder.parent.name for folder in finished_cells(out)) == sorted(finished.outcomes)
    assert {folder: (folder / "rank-1.jsonl").read_bytes() for folder in kept} == kept
    assert len(kept) >= 4
    assert "cancelled" in causes(out)
    losses = pd.read_parquet(out / "metrics.parquet").query("measure == 'loss' and status == 'ok'")
    assert set(losses.groupby("task", observed=True).size()) == {24}
    assert queue() == []


def test_a_job_that_is_suspended_for_longer_than_the_hang_limit_has_not_hung(slurm, tmp_path):
    out = tmp_path / "run"
    controller = started(out, "matrix.zero_stage=3", "steps=100", "timeouts.step=8", "device=cpu", "launcher=slurm")
    records = out / "attempts/baseline/tiny-llama-z3-n1-fp32/1/rank-0.jsonl"
    eventually(lambda: records.exists() and '"step": 2' in records.read_text())
    job_folder = out / json.loads(records.with_name("task.json").read_text())["job"]  # its number depends on the cache
    job = next(job_folder.glob("*_submission.sh")).name.partition("_")[0]
    sh("scontrol", "suspend", job)
    time.sleep(14)
    assert not records.with_name("result.json").exists()
    sh("scontrol", "resume", job)
    assert controller.wait() == 0
    assert [folder.name for folder in finished_cells(out)] == ["1"]


def test_ctrl_c_leaves_the_jobs_and_says_so_and_cancel_stops_a_live_controller_too(slurm, tmp_path):
    arguments, out = ("matrix.nodes=2", "device=cpu", "launcher=slurm", "site.slurm.sbatch.hold=true"), tmp_path / "run"
    controller = started(out, *arguments)
    printed = out.with_name("printed.txt")
    eventually(lambda: "JobHeldUser" in printed.read_text())
    controller.send_signal(signal.SIGINT)
    assert controller.wait() == 3
    (job,) = queue()
    assert f"job 1 ({job}) is queued" in printed.read_text()
    assert f"To stop it: python -m runner cancel {out}" in printed.read_text()

    controller = started(out, *arguments)
    eventually(lambda: "Waiting for jobs that were submitted earlier" in printed.read_text())
    assert verb("report", out)[0] == 3
    assert queue() == [job]
    assert verb("cancel", out)[0] == 0
    assert controller.wait() == 3
    assert queue() == []


def test_detaching_again_submits_what_a_limit_held_back_and_nothing_twice(slurm, tmp_path):
    arguments = ("matrix.nodes=2", "device=cpu", "launcher=slurm", "site.slurm.sbatch.hold=true", "--detach")
    first = qualify(tmp_path / "run", *arguments, "site.slurm.max_jobs=2")
    assert first.status == 3, first.stderr
    assert "1 more will be submitted" in first.stderr, first.stderr
    assert len(queue()) == 2, first.stderr
    for _ in range(2):
        assert qualify(tmp_path / "run", *arguments).status == 3
        assert len(queue()) == 3
    assert sh("squeue", "--noheader", "--format=%E").count(f"afterany:{min(queue(), key=int)}") == 2


def test_doctor_passes_a_sound_site_and_names_the_cure_for_a_broken_network(slurm, tmp_path):
    arguments = ("doctor", "launcher=slurm", "device=cpu", "procs_per_node=1")
    status, output = verb(*arguments, f"out={tmp_path / 'sound'}")
    assert status == 0, output
    assert "gloo gives the right sum across n1 and n2" in output, output
    status, output = verb(*arguments, "site.env.GLOO_SOCKET_IFNAME=ib0", f"out={tmp_path / 'broken'}")
    assert status == 1, output
    assert "FAILED all-reduce" in output, output
    assert "GLOO_SOCKET_IFNAME under site.env" in output, output


def test_a_partitions_gpus_are_asked_for_and_never_swapped_for_the_cpu(slurm, tmp_path):
    status, output = verb("doctor", "launcher=slurm", "site.slurm.cpus_per_proc=1", f"out={tmp_path / 'run'}")
    assert status == 1, output
    assert "FAILED devices: the run is on GPUs, but torch" in output, output
    assert "--gres=gpu:2" in next(tmp_path.glob("run/jobs/1/*_submission.sh")).read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["site.slurm.partition=mian"], "no partition 'mian'. Did you mean main?"),
        (
            ["device=cuda", "procs_per_node=8"],
            "needs 8 GPUs on each node, and those of the partition main have at most 2",
        ),
        (["matrix.nodes=3"], "needs 3 nodes, and the partition main has 2"),
        (["site.slurm.max_nodes=1"], "above site.slurm.max_nodes=1"),
        (["site.slurm.qos=gold"], "Invalid qos"),
        (["site.slurm.account=nobody"], "Invalid account"),
        (["site.slurm.constraint=h100&ib"], "Invalid feature"),
        (["baseline.image={registry}/absent:1"], "There is no image {registry}/absent:1"),
        (["baseline.image=absent.sif"], "absent.sif does not exist"),
        (["site.slurm.modules=[absent]"], "could not start the worker"),
        (["out={unseen}/run"], "the nodes cannot see {unseen}/run"),
    ],
)
def test_bad_input_gets_its_cause_before_any_training_and_leaves_no_job(
    slurm, container_lab, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.setenv("PATH", f"{container_lab.folder}/bin", prepend=":")
    places = {"registry": container_lab.env["LAB_REGISTRY"], "unseen": slurm.folder / "login-only"}
    filled_in = [argument.format(**places) for argument in arguments]
    status, output = verb("+sweep=hpz", "launcher=slurm", "device=cpu", f"out={tmp_path / 'run'}", *filled_in)
    assert status == 2, output
    assert cause.format(**places) in output, output
    assert "Traceback" not in output, output
    assert queue() == [], output
    assert results(tmp_path / "run") == {}
