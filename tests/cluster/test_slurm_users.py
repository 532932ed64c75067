"""Runs of a user other than root, on a real Slurm. That user must be able to read the checkout and its Python."""

import json
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from runner.config.site import Containers
from runner.stacks.images.provider import Images
from tests.support.labs import queue, sh
from tests.support.light_runs import LOSSES
from tests.support.package_index import wheel
from tests.support.real_runs import ROOT, RUNNER, qualify

pytestmark = pytest.mark.cluster
USER = pwd.getpwnam("nobody")


@pytest.fixture
def home():
    """pytest's own folders are closed to other users."""
    folder = Path(tempfile.mkdtemp(prefix="home-"))
    (folder / "wheels").mkdir()
    wheel(folder / "wheels", "torch", "2.0")
    (folder / "conf/stack").mkdir(parents=True)
    (folder / "conf/stack/made-up.yaml").write_text('torch: "2.0"')
    os.chown(folder, USER.pw_uid, USER.pw_gid)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def runner(slurm, home):
    """Gives the command that starts the runner as that user, on the login node."""

    def command(**variables):
        variables |= {"HOME": home, "USER": USER.pw_name, "PATH": os.environ["PATH"], "PYTHONPATH": ROOT}
        variables |= {"SLURM_CONF": slurm.env["SLURM_CONF"], "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": home / "wheels"}
        settings = [f"{name}={value}" for name, value in variables.items()]
        return (ROOT / "slurm/lab.sh", "run-as", slurm.folder, USER.pw_name, "env", "-i", *settings, *RUNNER)

    yield command
    sh("scancel", f"--user={USER.pw_name}")


def made_up_job(home, nodes=2):
    stack = ("--config-dir", home / "conf", "stack=made-up", "candidate.env.NEW=1")
    command = (f"command={LOSSES}", "command.per=node", "command.repeats=0")
    return (*stack, *command, "launcher=slurm", "device=cpu", f"matrix.nodes={nodes}", "procs_per_node=1")


def owners(folder):
    return {path.lstat().st_uid for path in folder.rglob("*")}


@pytest.mark.parametrize("slurm", ["accounting", "no-accounting"], indirect=True)
def test_a_user_detaches_cancels_and_resumes_a_run_and_roots_job_is_left_alone(runner, home):
    roots = sh("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    out = home / "run"
    held = qualify(out, *made_up_job(home), "site.slurm.sbatch.hold=true", "--detach", program=runner(), cwd=home)
    assert held.status == 3, held.stderr
    assert queue(f"--user={USER.pw_name}")
    subprocess.run([*runner(), "cancel", out], check=True, cwd=home)
    assert queue() == [roots]
    finished = qualify(out, *made_up_job(home), program=runner(), cwd=home)
    assert finished.status == 0, finished.stdout + finished.stderr
    assert owners(out) == {USER.pw_uid}


def test_a_users_docker_containers_write_files_as_that_user(runner, home, containers, slurm, monkeypatch):
    """The one Docker daemon is outside the nodes' networks. So the job has one node, and its containers no network."""
    (home / "bin").mkdir()
    rewrite = 'for word; do shift; [ "$word" = --network=host ] && word=--network=none; set -- "$@" "$word"; done'
    (home / "bin/docker").write_text(f'#!/bin/sh\n{rewrite}\nexec /usr/bin/docker "$@"\n')
    (home / "bin/docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")
    containers.folder.chmod(0o755)
    os.chown(containers.folder / "docker.sock", USER.pw_uid, -1)  # in place of the docker group
    slurm.do("relay", containers.env["LAB_REGISTRY"])
    arguments = (*made_up_job(home, nodes=1), f"baseline.image={containers.base}", "site.containers.runtime=docker")
    finished = qualify(home / "run", *arguments, program=runner(DOCKER_HOST=containers.env["DOCKER_HOST"]), cwd=home)
    assert finished.status == 0, finished.stdout + finished.stderr
    assert owners(finished.out) == {USER.pw_uid}


def test_a_user_trains_on_two_nodes_through_the_pyxis_stand_in(images, runner, home, pyxis, containers):
    image = shutil.copy(Images(Containers(runtime="pyxis")).container(images[0]).image, home / "torch.sqsh")
    arguments = ("matrix.zero_stage=3", "matrix.nodes=2", "procs_per_node=1", "steps=2", "launcher=slurm", "device=cpu")
    finished = qualify(home / "run", *arguments, f"baseline.image={image}", program=runner(), cwd=home)
    assert finished.status == 0, finished.stdout + finished.stderr
    records = sorted(finished.out.glob("attempts/baseline/tiny-llama-z3-n2-fp32/1/rank-*.jsonl"))
    assert [json.loads(path.read_text().partition("\n")[0])["host"] for path in records] == ["n1", "n2"]
    assert owners(finished.out) == {USER.pw_uid}
