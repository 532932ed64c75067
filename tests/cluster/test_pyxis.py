"""Jobs on a real Slurm, through a stand-in for pyxis and enroot. No host has NVIDIA's tools or squashfuse."""

import json

import pytest

from runner.config.site import Containers
from runner.stacks.images.provider import Images
from tests.support.labs import ONE_HPZ_CELL, queue, sh
from tests.support.launcher_rig import Rig
from tests.support.real_runs import blocking, eventually, qualify

pytestmark = pytest.mark.cluster


@pytest.fixture
def rig(slurm, pyxis, containers, tmp_path):
    images = Images(Containers(runtime="pyxis"))
    container = images.container(images.pin(containers.base)).with_mounts([tmp_path / "run"])
    (pyxis / "unpacked").write_text("")
    rig = Rig("slurm", tmp_path / "run", container)
    yield rig
    rig.close()


def kept_containers(pyxis):
    return sorted(path.parent.name for path in pyxis.glob("data/*/*"))


@pytest.mark.parametrize("squashfuse", [True, False])
def test_a_cuda_image_is_read_on_a_login_node_without_gpus(
    images, pyxis, containers, tmp_path, monkeypatch, squashfuse
):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    monkeypatch.setenv("QUALIFY_CACHE", str(tmp_path / "cache"))
    if squashfuse:
        (tmp_path / "squashfuse").symlink_to("/bin/true")
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    said = []
    provider = Images(Containers(runtime="pyxis"), say=said.append)
    assert provider.inspect(images[0], None, "baseline").versions["deepspeed"] == "0.18.3"
    assert any("Unpacking" in line for line in said) != squashfuse


def test_a_regression_is_caught_with_pins_over_a_cuda_image(images, slurm, pyxis, containers, tmp_path):
    arguments = (*ONE_HPZ_CELL, "launcher=slurm")
    stacks = (f"baseline.image={images[0]}", "candidate.deepspeed=0.18.2", "site.containers.runtime=pyxis")
    finished = qualify(tmp_path / "run", *arguments, *stacks, "device=cpu")
    assert finished.status == 1, finished.stderr
    assert blocking(finished.cell())[0]["signal"] == "loss"
    records = sorted(finished.out.glob("attempts/candidate/tiny-llama-z3-hpz2-n2-fp32/1/rank-*.jsonl"))
    assert [json.loads(path.read_text().partition("\n")[0])["host"] for path in records] == ["n1", "n1", "n2", "n2"]
    assert kept_containers(pyxis) == []


def test_a_container_gets_only_the_variables_that_are_passed(rig, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_passed")
    for name in ("CLOUD_LOGIN", "AWS_SECRET_ACCESS_KEY", "SLURM_MY_TOKEN", "ENROOT_MY_PASSWORD"):
        monkeypatch.setenv(name, "kept back")
    job = rig.submit(secrets={"MY_TOKEN": "s3cr3t, value"}, passed=["HF_TOKEN"])
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    report = rig.worker_report(job, node=1)
    assert report["in_image"]
    assert report["env"]["HF_TOKEN"] == "hf_passed"
    assert report["env"]["MY_TOKEN"] == "s3cr3t, value"
    assert [name for name, value in report["env"].items() if value == "kept back"] == []


def test_a_job_gets_its_gpus_though_the_shell_has_turned_the_hook_off(rig, tmp_path, monkeypatch):
    (tmp_path / "nvidia-container-cli").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "void")
    variables = rig.worker_report(rig.submit(device="cuda"), node=1)["env"]
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert variables["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_stacks_image_is_unpacked_once_on_each_node_and_removed_with_the_job(rig, pyxis):
    job = rig.submit({}, {}, {})
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    assert sorted((pyxis / "unpacked").read_text().split()) == ["n1", "n2"]
    assert kept_containers(pyxis) == []


def test_a_later_job_removes_the_container_of_a_killed_job_and_not_that_of_a_running_one(rig, pyxis, tmp_path):
    other = Rig("slurm", tmp_path / "other", rig.container.with_mounts([tmp_path / "other"]))
    other.keep_jobs_running()
    running, killed = other.submit({}, {}), other.submit({}, {})
    for job in (running, killed):
        other.worker_report(job, node=1)
    sh("scancel", f"--name={killed.label}")
    eventually(lambda: len(queue()) == 1)
    assert kept_containers(pyxis) == ["n1", "n1", "n2", "n2"]
    rig.wait_for_state(rig.submit({}, {}), "ended")
    assert kept_containers(pyxis) == ["n1", "n2"]
    other.let_jobs_finish()
    assert other.wait_for_state(running, "ended").job_exit.cause == "finished"
    assert kept_containers(pyxis) == []
