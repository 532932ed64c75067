"""The launcher against a real queue's limits and ways of ending a job."""

import pytest

from runner.config.site import Site, Slurm
from runner.launch.jobs import Job
from runner.launch.registry import LAUNCHERS
from runner.stacks.images.runtimes import Container
from tests.support.labs import queue, sh
from tests.support.launcher_rig import Rig
from tests.support.real_runs import eventually

pytestmark = pytest.mark.cluster


@pytest.fixture
def rig(slurm, tmp_path):
    def make(waits=True, **site):
        rig = Rig("slurm", tmp_path / "run", None)
        rig.launcher = LAUNCHERS["slurm"](Site(slurm=Slurm(**site)))
        if waits:
            rig.keep_jobs_running()
        return rig

    return make


def cause_seen_later(rig, job):
    """By a command that comes once the controller has forgotten the job."""
    eventually(lambda: not queue("--states=all", f"--name={job.label}"))
    later = rig.new_launcher()
    later.adopt([Job.read(job.folder)], watched=False)
    return later.poll()[job.name].job_exit.cause


@pytest.mark.parametrize("slurm", ["accounting", "no-accounting"], indirect=True)
def test_preemption_and_node_failure_are_told_apart_also_after_slurm_has_forgotten(rig, slurm):
    rig = rig(cpus_per_proc=4, sbatch={"no-requeue": True})
    preempted = rig.submit()
    rig.worker_report(preempted)
    sh("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert rig.wait_for_state(preempted, "ended").job_exit.cause == "preempted"

    stranded = rig.submit()
    rig.worker_report(stranded)
    slurm.do("kill-node", "n2")
    try:
        assert rig.wait_for_state(stranded, "ended").job_exit.cause == "node_failure"
    finally:
        slurm.do("start-node", "n2")
    assert [cause_seen_later(rig, job) for job in (preempted, stranded)] == ["preempted", "node_failure"]


@pytest.mark.parametrize("slurm", ["no-accounting"], indirect=True)
def test_a_job_asks_for_no_more_than_the_partitions_limit_and_reaching_it_is_named(rig):
    rig = rig(partition="brief")
    job = rig.submit()
    assert rig.launcher.time_limit_s() == 60
    rig.worker_report(job)
    sh("scontrol", "update", f"JobId={queue()[0]}", "EndTime=now+1")
    assert rig.wait_for_state(job, "ended").job_exit.cause == "time_limit"
    assert cause_seen_later(rig, job) == "time_limit"


@pytest.mark.parametrize("site", [{"qos": "single"}, {"max_jobs": 1}])
def test_jobs_beyond_a_submit_limit_are_held_back_until_there_is_room(rig, site):
    rig = rig(**site)
    first, second = rig.submit(), rig.submit()
    rig.worker_report(first)
    assert rig.launcher.poll()[second.name].state == "held"
    assert len(queue()) == 1
    rig.let_jobs_finish()
    assert rig.wait_for_state(second, "ended").job_exit.cause == "finished"


def test_a_cap_on_nodes_holds_with_no_controller_and_one_query_covers_every_job(rig, slurm):
    rig = rig(max_nodes=2)
    jobs = [rig.submit(nodes=nodes) for nodes in (1, 1, 1, 2)]
    eventually(lambda: len(queue("--states=running")) == 2)
    assert sh("squeue", "--noheader", "--states=pending", "--format=%r").split() == ["Dependency"] * 2

    inspector = rig.new_launcher()
    inspector.adopt(jobs, watched=False)
    (slurm.folder / "calls").write_text("")
    assert [job_status.state for job_status in inspector.poll().values()] == ["running", "running", "queued", "queued"]
    assert [call.split()[0] for call in (slurm.folder / "calls").read_text().splitlines()] == ["squeue"]


def test_a_job_that_can_never_start_says_why(rig):
    rig = rig(sbatch={"hold": True})
    job = rig.submit()
    sh("scontrol", "update", f"JobId={queue()[0]}", "Partition=brief")
    sh("scontrol", "release", queue()[0])
    job_exit = eventually(lambda: rig.launcher.poll()[job.name].job_exit, seconds=60)
    assert job_exit.cause == "impossible"
    assert "Lower site.slurm.time_limit" in job_exit.detail


def test_a_controller_that_does_not_answer_is_not_the_end_of_a_job(rig, monkeypatch, tmp_path):
    rig = rig()
    job = rig.submit()
    rig.worker_report(job)
    (tmp_path / "empty.conf").touch()
    with monkeypatch.context() as broken:
        broken.setenv("SLURM_CONF", str(tmp_path / "empty.conf"))
        job_status = eventually(
            lambda: "does not answer" in (status := rig.launcher.poll()[job.name]).detail and status
        )
    assert job_status.job_exit is None
    rig.let_jobs_finish()
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"


def test_a_job_whose_files_appear_late_is_waited_for(rig):
    """No NFS is here, so the file is hidden by hand."""
    rig = rig(waits=False)
    job = rig.submit()
    eventually(lambda: not queue())
    hidden = (job.folder / "turn-1.started").rename(job.folder / "hidden")
    assert "files have yet to appear" in rig.wait_for_state(job, "running").detail
    hidden.rename(job.folder / "turn-1.started")
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"


def test_nodes_meet_though_their_names_in_slurm_are_no_host_names(rig, slurm):
    hosts = slurm.folder / "hosts"
    known = hosts.read_text()
    hosts.write_text(known.replace(" n1", " rack1-a").replace(" n2", " rack1-b"))
    try:
        rig = rig(waits=False)
        assert rig.worker_report(rig.submit(), node=1)["peers"] == 1
    finally:
        hosts.write_text(known)


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_an_engine_is_given_the_jobs_gpus_by_uuid(rig, tmp_path, monkeypatch, engine):
    """The engine and nvidia-smi are made up. Slurm's numbers hold only inside the job's control group."""
    programs = {
        engine: 'until [ "$1" = IMAGE ]; do shift; done; shift; exec "$@"',
        "nvidia-smi": 'echo "GPU-number-${1#--id=}-of-$(hostname)"',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    rig = rig(waits=False)
    job = rig.submit(device="cuda", container=Container(runtime=engine, image="IMAGE"))
    assert rig.worker_report(job, node=1)["env"]["CUDA_VISIBLE_DEVICES"] == "GPU-number-0-of-n2"
