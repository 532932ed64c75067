"""The worker on its own, given tasks directly."""

import time
from dataclasses import replace

import pytest

from runner.launch.local.launcher import LocalLauncher
from runner.plan import request
from runner.scheduler import run_setup, task_requests, worker_source
from runner.scheduler.dispatch import Dispatcher
from runner.stacks import prepare, specs
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import RunFolder

pytestmark = pytest.mark.training


class Bench:
    def __init__(self, folder, *arguments, gpus=0):
        asked = request.read(arguments, gpus=gpus)
        self.plan, self.folder = asked.plan, RunFolder(folder)
        stacks = prepare.new(specs.read(asked.sides), asked.default_pins, False, print)
        manifest = self.manifest = run_setup.begin(self.folder, asked, {}, stacks, {})
        worker_source.stage(self.folder)
        self.dispatcher = Dispatcher(self.folder, manifest, {"baseline": stacks[0].environment}, asked.settings)

    def run(self, wanted):
        launcher, collector = LocalLauncher(), Collector(self.folder)
        for packed in self.dispatcher.pack(wanted, collector.evidence(), None):
            launcher.submit(self.dispatcher.write(packed, collector.evidence()))
        while any(job.state != "ended" for job in launcher.poll().values()):
            time.sleep(0.1)
        return collector.evidence()


def test_probes_leave_training_bitwise_unchanged(tmp_path):
    bench = Bench(
        tmp_path,
        "matrix.zero_stage=0,1,2,3",
        "matrix.precision=fp32,bf16",
        "paired=[{grad_accum:[2,2,1],offload:[none,optimizer,none],hpz:[1,1,2]}]",
        "steps=5",
    )
    watched = [task_requests.cell("baseline", bench.plan, cell, Evidence({})) for cell in bench.plan.cells]
    bare = [replace(order, task=f"bare-{order.task}", spec=order.spec | {"probes": False}) for order in watched]
    bench.run(task_requests.inputs("baseline", bench.manifest, "tiny-llama"))
    evidence = bench.run([*watched, *bare])

    assert len(watched) == 16
    for order in watched:
        (probed,), (unprobed,) = (evidence.of("baseline", task) for task in (order.task, f"bare-{order.task}"))
        assert (probed.status, unprobed.status, probed.failed_probes) == ("ok", "ok", {})
        assert {"weights", "gradients", "update", "second_moment"} <= set(probed.traces) - set(unprobed.traces)
        assert (len(probed.series("loss")), len(probed.checksums)) == (5, 21)
        assert (probed.series("loss"), probed.checksums) == (unprobed.series("loss"), unprobed.checksums), order.task


def test_gpus_that_torch_cannot_use_are_never_swapped_for_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (stack_facts,) = (
        Bench(tmp_path, "matrix.nodes=1", gpus=2).run([task_requests.stack_check("baseline")]).of("baseline", "survey")
    )
    assert stack_facts.status == "unusable"
    assert "the run is on GPUs, but torch" in stack_facts.summary
