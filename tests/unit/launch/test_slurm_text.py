"""Batch scripts, and the parsing of Slurm's answers."""

import math
import re
import sys
from pathlib import Path

import pytest

from runner.config.site import Containers, Slurm
from runner.errors import UsageError
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.slurm import agent, client, partitions, states
from runner.stacks.images import files, reference
from runner.store.job_exit import JobExit
from tests.support.real_runs import ROOT

RECORDED = Path(__file__).parents[2] / "recorded"
DIGEST = f"sha256:{'a' * 64}"


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("pyxis", ["site=pyxis"]),
        ("apptainer", ["site=apptainer"]),
        ("docker", ["site=pyxis", "site.containers.runtime=docker"]),
        ("no-containers", ["site=no-containers", "device=cuda", "procs_per_node=4"]),
    ],
)
def test_the_example_sites_give_the_recorded_scripts(cli, monkeypatch, name, arguments):
    monkeypatch.setattr("os.getuid", lambda: 1000)
    monkeypatch.setattr("os.getgid", lambda: 1000)
    monkeypatch.setattr("os.getgroups", lambda: [1000, 2000])
    sweep = ("matrix.nodes=2", "candidate.deepspeed=0.18.3", "candidate.env.WANDB_API_KEY=planted", "out=/shared/run")
    status, out, _ = cli("plan", "--scripts", "--config-dir", ROOT / "slurm", "launcher=slurm", *sweep, *arguments)
    script = out.partition("##### Job 3\n")[2].replace(sys.executable, "PYTHON").replace(str(ROOT), "CHECKOUT")
    assert status == 0
    assert script.strip() == (RECORDED / f"{name}.sbatch").read_text().strip()
    assert "planted" not in out


def test_a_job_on_gpus_asks_for_time_to_start_cuda_in_each_task(cli):
    sweep = ("+sweep=release", "candidate.deepspeed=0.20.2", "launcher=slurm", "device=cuda", "procs_per_node=8")
    _, table, _ = cli("plan", *sweep)
    number, cells = re.search(r"^(\d+) +1 x 8 +\d+ +(\d+) cells", table, re.MULTILINE).groups()
    _, scripts, _ = cli("plan", "--scripts", *sweep)
    minutes = re.search(r"--time=(\d+)", scripts.partition(f"##### Job {number}\n")[2])[1]
    assert 60 * int(minutes) / (2 * int(cells)) > 15  # seconds for a cell on one stack


def test_enroot_gets_a_digest_in_the_form_that_all_its_versions_take():
    command = files.convert_command(reference.parse(f"ubuntu:24.04@{DIGEST}"), "pyxis", Containers(), Path("/x.sqsh"))
    assert command == ["enroot", "import", "--output=/x.sqsh", f"docker://registry-1.docker.io#library/ubuntu:{DIGEST}"]


def test_without_sbatch_nothing_is_built_or_written(cli, tmp_path):
    status, _, err = cli("+sweep=hpz", "launcher=slurm", "out=run")
    assert status == 2
    assert "needs Slurm's sbatch" in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        ("slurm: {partiton: gpu}", "Did you mean site.slurm.partition?"),
        ("slurm: {time_limit: 2h}", "Give minutes"),
        ("slurm: {time_limit: 4:00:00}", "put it in quotes"),
        ("slurm: {sbatch: {--nodes: 4}}", "cannot set 'nodes'"),
        ('slurm: {account: "a\\nrm -rf x"}', "Keep it to one line"),
        ("slurm: {setup: [export HF_TOKEN=hf_abc]}", "Move it to site.env"),
        ("containers: {mounts: [scratch]}", "Write /SOURCE"),
        ("containers: {runtime: aptainer}", "Did you mean apptainer?"),
        ("env: {A B: 1}", "cannot name an environment variable"),
    ],
)
def test_a_bad_site_file_gets_its_cause(cli, config_dir, site, cause):
    status, _, err = cli("plan", "+sweep=hpz", "--config-dir", config_dir(site__mine=site), "site=mine")
    assert status == 2, err
    assert cause in err, err


def test_a_site_file_may_leave_keys_empty_and_give_a_number_or_one_module(cli, config_dir):
    site = "env:\ncontainers:\nslurm:\n  account: 1234\n  qos:\n  modules: cuda/13.0\n  time_limit: '1:30:00'\n"
    arguments = (
        "+sweep=hpz",
        "--config-dir",
        config_dir(site__mine=site),
        "site=mine",
        "launcher=slurm",
        "steps=99999",
    )
    _, out, _ = cli("plan", "--scripts", *arguments, "site.slurm.constraint=a100&ib", "site.slurm.partition=a,b")
    for line in ("--account=1234", "--constraint='a100&ib'", "--partition=a,b", "--time=90", "module load cuda/13.0"):
        assert line in out


def test_sinfo_is_read_for_gpus_of_each_type_and_the_time_limit():
    listing = "gpu*|a1|2-12:00:00|gpu:a100:4(S:0-1),gpu:v100:2\ngpu*|a2|2-12:00:00|gpu:8\ncpu|c1|infinite|(null)\n"
    assert partitions.parse(listing, Slurm(), None) == partitions.Partition("gpu", 3600, [6, 8])
    assert partitions.parse(listing, Slurm(gpu_type="a100"), "gpu").gpus == [4, 0]
    assert partitions.parse(listing, Slurm(), "cpu") == partitions.Partition("cpu", math.inf, [0])
    with pytest.raises(UsageError, match=r"No node of gpu has a h100 GPU.*gpu:a100:4"):
        partitions.parse(listing, Slurm(gpu_type="h100"), None)
    with pytest.raises(UsageError, match="no default partition"):
        partitions.parse("cpu|c1|30:00|(null)", Slurm(), None)


@pytest.mark.parametrize(
    ("state", "log", "cause"),
    [
        ("OUT_OF_MEMORY", "", "out_of_memory"),
        ("COMPLETED", "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.", "out_of_memory"),
        (None, "slurmstepd: error: Detected 2 oom_kill events in StepId=7.batch.", "out_of_memory"),
        ("CANCELLED by 1001", "", "cancelled"),
        ("CANCELLED by 0", "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "preempted"),
        ("CANCELLED by 0", "DUE TO NODE FAILURE\nSlurm has started this job again.", "cancelled"),
        (None, "DUE TO PREEMPTION ***\n*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "cancelled"),
        (None, "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated ***", "cancelled"),
        ("BOOT_FAIL", "", "node_failure"),
        (None, "", "unknown"),
    ],
)
def test_job_exits_that_the_test_cluster_cannot_stage(job, state, log, cause):
    (job.folder / "7_0_log.out").write_text(log)
    parsed_state = state and states.parse_rows(f"7|x|{state}|n1|None")[0].state
    assert states.exit_of_ended_job(job, parsed_state) == JobExit(cause=cause)


def test_cleanup_output_does_not_hide_why_a_worker_never_started(job):
    cleanup_noise = [
        "srun: error: n2: task 1: Exited",
        "0: slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 12:00 ***",
    ]
    cleanup_noise += ['0: time="12:00" level=error msg="container has already been removed"'] * 3
    (job.folder / "7_0_log.out").touch()
    (job.folder / "turn-1.log").write_text("\n".join(["1: No module named x", *cleanup_noise]))
    assert states.exit_of_ended_job(job, "COMPLETED") == JobExit(cause="no_worker", detail="1: No module named x")


@pytest.fixture
def job(tmp_path):
    job_step = JobStepLaunch(step_file=Path("jobs/1/turn-1.json"), python=Path("python"), variables={})
    shape = {"nodes": 1, "procs_per_node": 1, "device": "cpu", "turns": [job_step], "seconds": 1}
    job = Job(name="1", label="x", launcher="slurm", root=tmp_path, **shape)
    job.folder.mkdir(parents=True)
    return job


@pytest.mark.parametrize("state", ["SUSPENDED", "REQUEUED", "REQUEUE_HOLD", "COMPLETING", "A_NEW_STATE"])
def test_only_a_final_state_ends_a_job(state):
    (row,) = states.parse_rows(f"7|x|{state}|n1|None")
    assert row.is_final is False
    assert states.status_of_live_job(row).job_exit is None


def test_the_shells_slurm_defaults_stand_only_where_the_site_is_silent(monkeypatch):
    variables = {
        "SBATCH_ACCOUNT": "a",
        "SBATCH_PARTITION": "p",
        "SLURM_CONF": "c",
        "SLURM_JOB_ID": "1",
        "SQUEUE_USERS": "u",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert set(variables) & set(client.environment(["partition"])) == {"SBATCH_ACCOUNT", "SLURM_CONF"}


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("PENDING", "launch failed requeued held"),
        ("PENDING", "user env retrieval failed requeued held"),
        ("REQUEUE_HOLD", "launch failure limit exceeded requeued held"),
        ("REQUEUE_HOLD", "JobHoldMaxRequeue"),
    ],
)
def test_a_job_that_slurm_holds_after_a_failed_launch_is_not_waited_for(state, reason):
    (row,) = states.parse_rows(f"7|x|{state}||{reason}")
    job_exit = states.status_of_live_job(row).job_exit
    assert job_exit.cause == "impossible"
    assert reason in job_exit.detail


def test_a_job_that_someone_requeued_and_held_is_waited_for():
    (row,) = states.parse_rows("7|x|REQUEUE_HOLD||job requeued in held state")
    assert states.status_of_live_job(row).job_exit is None


def plan_on(cli, tmp_path, gres, *arguments):
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho 'main*|n1|infinite|{gres}'\n")
    (tmp_path / "sinfo").chmod(0o755)
    return cli("plan", "matrix.zero_stage=3", "launcher=slurm", *arguments)


@pytest.mark.parametrize(
    "gres", ["gpu:pvc:4", "gpu:hl225:8(S:0-1)", "gpu:trainium1:16", "xpu:4", "hpu:gaudi2:8", "tpu:4", "npu:910b:8"]
)
def test_a_partition_with_only_another_accelerator_needs_device_cpu(cli, tmp_path, gres):
    status, _, err = plan_on(cli, tmp_path, gres)
    assert status == 2
    assert gres.partition("(")[0] in err
    assert "device=cpu" in err
    assert plan_on(cli, tmp_path, gres, "device=cpu")[0] == 0


@pytest.mark.parametrize(
    ("gres", "device"),
    [
        ("gpu:mi300x:8", "cuda"),
        ("gpu:nvidia_rtx_pro_6000_blackwell_max-q:4", "cuda"),
        ("gpu:a100:4,npu:2", "cuda"),
        ("nvme:1,tmpuser:100", "cpu"),
    ],
)
def test_other_resources_are_not_taken_for_such_an_accelerator(cli, tmp_path, gres, device):
    status, out, err = plan_on(cli, tmp_path, gres)
    assert status == 0, err
    assert f"on {device}" in out


@pytest.mark.parametrize(("device_file", "expected"), [("kfd", "2,3 unset"), ("nvidia0", "2,3 2,3")])
def test_amd_gpus_are_selected_once_where_slurm_names_them_twice(job, tmp_path, monkeypatch, device_file, expected):
    programs = {
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        "python": 'echo "$ROCR_VISIBLE_DEVICES ${CUDA_VISIBLE_DEVICES-unset}"',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "env").symlink_to("/usr/bin/env")
    (tmp_path / device_file).touch()
    monkeypatch.setattr("runner.stacks.images.node_devices.DEV", tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    job = job.model_copy(update={"device": "cuda"})
    job.write()
    variables = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1"}
    variables |= {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"} | agent.secrets_variable(job)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    agent.run(str(job.folder))
    assert (job.folder / "turn-1.log").read_text().strip() == expected
