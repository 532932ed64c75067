"""What every launcher must do, with and without a container.

A launcher knows nothing of training, so the worker's own start-up is given a stand-in for its tasks.
"""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from runner.config.site import Containers, Site
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.registry import LAUNCHERS
from runner.protocol.messages import JobStep
from runner.scheduler import job_cleanup, worker_source
from runner.stacks.images.provider import Images
from runner.stacks.images.runtimes import Container
from runner.store.folder import RunFolder
from tests.support.real_runs import eventually, processes_in

STAND_IN = """
import json, os, time
from pathlib import Path
from ...protocol.layout import started_file
from . import peers

def run(turn_file, at):
    lines = peers.connect(at, int(os.environ["NODES"]))
    started_file(turn_file).touch()
    seen = {"began": time.time(), "port": at.port, "peers": len(lines), "env": dict(os.environ)}
    seen["in_image"] = not Path("/etc/slurm").exists()
    turn_file.with_suffix(f".seen-{at.node}").write_text(json.dumps(seen))
    while Path("inputs/wait").exists():
        time.sleep(0.05)
    raise SystemExit(int(os.environ.get("EXIT", 0)))
"""
AWKWARD = "a b'c\"d $(touch pwned) `x` é,%s;\nnext"
ON_A_CLUSTER = ["slurm", "slurm+apptainer", "slurm+podman", "local+apptainer", "local+podman", "local+docker"]


class Rig:
    def __init__(self, kind, root, container, claim=None):
        self.kind, self.run, self.container, self.claim = kind, RunFolder(root), container, claim
        worker_source.stage(self.run)
        self.run.write("worker/runner_worker/worker/runtime/node.py", STAND_IN)
        self.launcher = self.another()

    def another(self):
        return LAUNCHERS[self.kind](Site(k8s={"cpus_per_proc": 0.25}))

    def submit(self, *job_steps, nodes=2, after=(), **changes):
        folder = self.run.new_job()
        usual = {"python": Path("/usr/bin/python3" if self.container else sys.executable), "container": self.container}
        starts = [
            JobStepLaunch(
                step_file=folder / f"turn-{number}.json", variables={"NODES": str(nodes), **own}, **usual | changes
            )
            for number, own in enumerate(job_steps or [{}], start=1)
        ]
        shape = {"nodes": nodes, "procs_per_node": 1, "device": "cpu", "turns": starts, "seconds": 1, "after": after}
        label = f"test-{abs(hash(self.run.path))}-{folder.name}"
        job = Job(name=folder.name, label=label, launcher=self.kind, root=self.run.path, **shape)
        for start in starts:
            self.run.write(start.step_file, json.dumps(asdict(JobStep([], nodes, "cpu", "fork", {}))))
        job.write()
        self.launcher.submit(job)
        return job

    def hold(self):
        self.run.write("inputs/wait", "")

    def let_go(self):
        for path in (self.run.path / "inputs/wait", *(self.claim.glob("*/run/inputs/wait") if self.claim else ())):
            path.unlink()

    def processes(self):
        return processes_in(Path("/qualify/run") if self.claim else self.run.path)

    def close(self):
        job_cleanup.cancel(self.run, self.launcher)
        self.launcher.close(self.run)

    def until(self, job, state):
        return eventually(lambda: (one := self.launcher.poll()[job.name]).state == state and one)

    def seen(self, job, job_step=1, node=0):
        path = job.folder / f"turn-{job_step}.seen-{node}"
        return json.loads(eventually(lambda: self.launcher.poll() and path.exists() and path.read_text(), seconds=60))


def rig_in_pods(request, root):
    claim, images = request.getfixturevalue("k8s").claim, Images(remote=print)
    return Rig("k8s", root, images.container(images.pin(request.getfixturevalue("containers").base)), claim)


IN_PODS = pytest.param("k8s", marks=[pytest.mark.cluster, pytest.mark.k8s])


@pytest.fixture(params=["local", *(pytest.param(name, marks=pytest.mark.cluster) for name in ON_A_CLUSTER), IN_PODS])
def rig(request, tmp_path):
    kind, _, runtime = request.param.partition("+")
    root, container = tmp_path / "a run, é: $(x) 'a' \"b\" %j \\n\nc", None
    if kind == "slurm":
        request.getfixturevalue("slurm")
    if runtime:
        lab = request.getfixturevalue("containers")
        images = Images(Containers(runtime=runtime, convert_options=["--mksquashfs-args=-comp lz4"]))
        pinned = images.pin(lab.base)
        images.interpreter(pinned, None, "baseline")
        container = images.container(pinned).seeing([root])
    rig = rig_in_pods(request, root) if kind == "k8s" else Rig(kind, root, container)
    yield rig
    rig.close()


def test_turns_run_in_order_on_every_node_and_one_that_fails_does_not_stop_the_next(rig):
    job = rig.submit({"EXIT": "3"}, {})
    assert rig.until(job, "ended").job_exit.cause == "finished"
    first, second = rig.seen(job), [rig.seen(job, 2, node) for node in (0, 1)]
    assert [(one["peers"], one["in_image"] or not rig.container) for one in second] == [(1, True), (1, True)]
    assert first["began"] < min(one["began"] for one in second)


def test_variables_arrive_unharmed_and_secrets_are_stored_nowhere(rig, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_from_the_shell")
    monkeypatch.setenv("CLOUD_LOGIN", "not for the candidate")
    job = rig.submit({"TEXT": AWKWARD}, secrets={"MY_TOKEN": "s3cr3t $(x) value"}, passed=["HF_TOKEN"])
    rig.until(job, "ended")
    env = rig.seen(job, node=1)["env"]
    assert (env["TEXT"], env["MY_TOKEN"], env["HF_TOKEN"]) == (AWKWARD, "s3cr3t $(x) value", "hf_from_the_shell")
    assert ("CLOUD_LOGIN" in env) == (rig.container is None)
    stored = [path for path in rig.run.path.rglob("*") if path.is_file() and ".seen-" not in path.name]
    text = b"".join(path.read_bytes() for path in stored) + rig.launcher.scripts([job])[0].encode()
    assert (b"s3cr3t" in text, b"hf_from" in text, (rig.run.path / "pwned").exists()) == (False, False, False)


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
    of_the_shell = {"HF_TOKEN": "hf_passed", "CLOUD_LOGIN": "kept back", "SLURM_MY_TOKEN": "kept back"}
    for name, value in of_the_shell.items():
        monkeypatch.setenv(name, value)
    rig = Rig("slurm", tmp_path / "run", Container(runtime="pyxis", image="unused"))
    job = rig.submit(secrets={"MY_TOKEN": "s3cr3t, value"}, passed=["HF_TOKEN"])
    assert rig.until(job, "ended").job_exit.cause == "finished"
    env = rig.seen(job, node=1)["env"]
    assert (env["HF_TOKEN"], env["MY_TOKEN"]) == ("hf_passed", "s3cr3t, value")
    assert [name for name in env if env[name] == "kept back"] == []


def test_jobs_side_by_side_get_their_own_ports_and_cancel_leaves_no_process(rig):
    rig.hold()
    one, other = rig.submit(nodes=1), rig.submit(nodes=1)
    behind = rig.submit(nodes=1, after=[one.name])
    assert rig.seen(one)["port"] != rig.seen(other)["port"]
    assert rig.processes()
    rig.launcher.cancel()
    assert {job_status.job_exit.cause for job_status in rig.launcher.poll().values()} == {"cancelled"}
    assert eventually(lambda: not rig.processes(), seconds=20)
    assert not list(behind.folder.glob("*.seen-*"))


def test_another_command_sees_a_job_run_and_a_job_waits_for_the_one_before(rig):
    rig.hold()
    first = rig.submit(nodes=1)
    second = rig.submit(nodes=1, after=[first.name])
    rig.seen(first)
    rig.until(first, "running")
    inspector = rig.another()
    inspector.adopt([Job.read(job.folder) for job in (first, second)], watched=True)
    assert [job_status.state for job_status in inspector.poll().values()] == ["running", "queued"]
    rig.let_go()
    assert rig.until(second, "ended").job_exit.cause == "finished"


def test_a_worker_that_cannot_start_is_named_with_the_cause(rig):
    shutil.rmtree(rig.run.path / "worker")
    job_exit = rig.until(rig.submit(), "ended").job_exit
    assert job_exit.cause == "no_worker"
    assert "No module named 'runner_worker'" in job_exit.detail
