"""What every launcher must do, with and without a container.

A launcher knows nothing of training, so the worker's own start-up is given a stand-in for its tasks.
"""

import shutil

import pytest

from runner.config.site import Containers
from runner.launch.jobs import Job
from runner.stacks.images.provider import Images
from runner.stacks.images.runtimes import Container
from tests.support.launcher_rig import AWKWARD, Rig, rig_in_pods
from tests.support.real_runs import eventually

ON_A_CLUSTER = ["slurm", "slurm+apptainer", "slurm+singularity", "slurm+podman"]
ON_A_CLUSTER += ["local+apptainer", "local+podman", "local+docker"]


IN_PODS = pytest.param("k8s", marks=[pytest.mark.cluster, pytest.mark.k8s])


@pytest.fixture(params=["local", *(pytest.param(name, marks=pytest.mark.cluster) for name in ON_A_CLUSTER), IN_PODS])
def rig(request, tmp_path, monkeypatch):
    kind, _, runtime = request.param.partition("+")
    root, container = tmp_path / "a run, é: $(x) 'a' \"b\" %j \\n\nc", None
    if kind == "slurm":
        request.getfixturevalue("slurm")
    if runtime:
        lab = request.getfixturevalue("containers")
        convert_options = ["--mksquashfs-args=-comp lz4"]
        if runtime == "singularity":  # which lacks that option, and would find the image that Apptainer converted
            convert_options = []
            monkeypatch.setenv("QUALIFY_CACHE", str(lab.folder / "singularity-cache"))
        images = Images(Containers(runtime=runtime, convert_options=convert_options))
        pinned = images.pin(lab.base)
        images.interpreter(pinned, None, "baseline")
        container = images.container(pinned).with_mounts([root])
    rig = rig_in_pods(request, root) if kind == "k8s" else Rig(kind, root, container)
    yield rig
    rig.close()


def test_job_steps_run_in_order_on_every_node_and_one_that_fails_does_not_stop_the_next(rig):
    job = rig.submit({"EXIT": "3"}, {})
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    first = rig.worker_report(job)
    second = [rig.worker_report(job, 2, node) for node in (0, 1)]
    for report in second:
        assert report["peers"] == 1
        assert report["in_image"] or not rig.container
        assert first["began"] < report["began"]


def test_variables_arrive_unharmed_and_secrets_are_stored_nowhere(rig, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_from_the_shell")
    monkeypatch.setenv("CLOUD_LOGIN", "not for the candidate")
    job = rig.submit({"TEXT": AWKWARD}, secrets={"MY_TOKEN": "s3cr3t $(x) value"}, passed=["HF_TOKEN"])
    rig.wait_for_state(job, "ended")
    env = rig.worker_report(job, node=1)["env"]
    assert env["TEXT"] == AWKWARD
    assert env["MY_TOKEN"] == "s3cr3t $(x) value"
    assert env["HF_TOKEN"] == "hf_from_the_shell"
    assert ("CLOUD_LOGIN" in env) == (rig.container is None)
    stored = [path for path in rig.run.path.rglob("*") if path.is_file() and ".seen-" not in path.name]
    text = b"".join(path.read_bytes() for path in stored) + rig.launcher.scripts([job])[0].encode()
    assert b"s3cr3t" not in text
    assert b"hf_from" not in text
    assert not (rig.run.path / "pwned").exists()


@pytest.mark.cluster
def test_under_pyxis_a_step_gets_only_the_variables_that_are_passed(slurm, tmp_path, monkeypatch):
    """pyxis hands on all that the step has. So real srun, less pyxis's options, shows what a container would get."""
    (srun := tmp_path / "bin/srun").parent.mkdir()
    keeps_the_rest = (
        'for word; do shift; case $word in --container-*|--no-container-*) ;; *) set -- "$@" "$word"; esac; done'
    )
    srun.write_text(f'#!/bin/sh\n{keeps_the_rest}\nexec {shutil.which("srun")} "$@"\n')
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", str(srun.parent), prepend=":")
    shell_variables = {"HF_TOKEN": "hf_passed", "CLOUD_LOGIN": "kept back", "SLURM_MY_TOKEN": "kept back"}
    for name, value in shell_variables.items():
        monkeypatch.setenv(name, value)
    rig = Rig("slurm", tmp_path / "run", Container(runtime="pyxis", image="unused"))
    job = rig.submit(secrets={"MY_TOKEN": "s3cr3t, value"}, passed=["HF_TOKEN"])
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    env = rig.worker_report(job, node=1)["env"]
    assert env["HF_TOKEN"] == "hf_passed"
    assert env["MY_TOKEN"] == "s3cr3t, value"
    assert [name for name in env if env[name] == "kept back"] == []


def test_jobs_side_by_side_get_their_own_ports_and_cancel_leaves_no_process(rig):
    rig.keep_jobs_running()
    first = rig.submit(nodes=1)
    second = rig.submit(nodes=1)
    behind = rig.submit(nodes=1, after=[first.name])
    assert rig.worker_report(first)["port"] != rig.worker_report(second)["port"]
    assert rig.processes()
    rig.launcher.cancel()
    assert {job_status.job_exit.cause for job_status in rig.launcher.poll().values()} == {"cancelled"}
    assert eventually(lambda: not rig.processes(), seconds=20)
    assert not list(behind.folder.glob("*.seen-*"))


def test_another_command_sees_a_job_run_and_a_job_waits_for_the_one_before(rig):
    rig.keep_jobs_running()
    first = rig.submit(nodes=1)
    second = rig.submit(nodes=1, after=[first.name])
    rig.worker_report(first)
    rig.wait_for_state(first, "running")
    inspector = rig.new_launcher()
    inspector.adopt([Job.read(job.folder) for job in (first, second)], watched=True)
    assert [job_status.state for job_status in inspector.poll().values()] == ["running", "queued"]
    rig.let_jobs_finish()
    assert rig.wait_for_state(second, "ended").job_exit.cause == "finished"


def test_a_worker_that_cannot_start_is_named_with_the_cause(rig):
    shutil.rmtree(rig.run.path / "worker")
    job_exit = rig.wait_for_state(rig.submit(), "ended").job_exit
    assert job_exit.cause == "no_worker"
    assert "No module named 'runner_worker'" in job_exit.detail
