"""Drives a real launcher with jobs whose worker runs a stand-in for its tasks, so that no training is needed."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from runner.config.site import Site
from runner.launch.jobs import Job, JobStepLaunch
from runner.launch.registry import LAUNCHERS
from runner.protocol.messages import JobStep
from runner.scheduler import job_cleanup, worker_source
from runner.stacks.images.provider import Images
from runner.store.folder import RunFolder
from tests.support.real_runs import eventually, processes_in

# Replaces the worker's node.py. It meets its peers, records what it saw, and waits while inputs/wait exists.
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


class Rig:
    """A run folder and a launcher of the given kind. `claim` is the host folder behind a Kubernetes volume claim."""

    def __init__(self, kind, root, container, claim=None):
        self.kind = kind
        self.run = RunFolder(root)
        self.container = container
        self.claim = claim
        worker_source.stage(self.run)
        self.run.write("worker/runner_worker/worker/runtime/node.py", STAND_IN)
        self.launcher = self.new_launcher()

    def new_launcher(self):
        """Make a second launcher, as another command would have."""
        return LAUNCHERS[self.kind](Site(k8s={"cpus_per_proc": 0.25}))

    def submit(self, *job_steps, nodes=2, after=(), device="cpu", timed=False, containers=None, **changes):
        """Submit a job. Each positional argument is one job step's variables; `changes` apply to every step.

        `containers` gives each step a container of its own.
        """
        folder = self.run.new_job()
        defaults = {
            "python": Path("/usr/bin/python3" if self.container else sys.executable),
            "container": self.container,
        }
        launches = [
            JobStepLaunch(
                step_file=folder / f"turn-{number}.json",
                variables={"NODES": str(nodes), **variables},
                **defaults | changes,
            )
            for number, variables in enumerate(job_steps or [{}], start=1)
        ]
        for index, container in enumerate(containers or []):
            launches[index] = launches[index].model_copy(update={"container": container})
        shape = {"nodes": nodes, "procs_per_node": 1, "device": device, "turns": launches, "seconds": 1}
        shape |= {"after": after, "timed": timed}
        label = f"test-{abs(hash(self.run.path))}-{folder.name}"
        job = Job(name=folder.name, label=label, launcher=self.kind, root=self.run.path, **shape)
        for launch in launches:
            self.run.write(launch.step_file, json.dumps(asdict(JobStep([], nodes, "cpu", "fork", {}))))
        job.write()
        self.launcher.submit(job)
        return job

    def keep_jobs_running(self):
        self.run.write("inputs/wait", "")

    def let_jobs_finish(self):
        for path in (self.run.path / "inputs/wait", *(self.claim.glob("*/run/inputs/wait") if self.claim else ())):
            path.unlink()

    def processes(self):
        return processes_in(Path("/qualify/run") if self.claim else self.run.path)

    def close(self):
        job_cleanup.cancel(self.run, self.launcher)
        self.launcher.close(self.run)

    def wait_for_state(self, job, state):
        def status_if_reached():
            status = self.launcher.poll()[job.name]
            return status if status.state == state else None

        return eventually(status_if_reached)

    def worker_report(self, job, job_step=1, node=0):
        """Wait for what the stand-in recorded on one node, and return it."""
        path = job.folder / f"turn-{job_step}.seen-{node}"
        return json.loads(eventually(lambda: self.launcher.poll() and path.exists() and path.read_text(), seconds=60))


def rig_in_pods(request, root):
    """Make a Rig on the test Kubernetes cluster."""
    claim = request.getfixturevalue("k8s").claim
    images = Images(remote=print)
    base = images.pin(request.getfixturevalue("containers").base)
    return Rig("k8s", root, images.container(base), claim)
