"""The worker on its own, given tasks directly."""

from dataclasses import replace

import pytest

from runner.judge.judge import Criteria, judge
from runner.scheduler import pending, task_requests, workloads
from runner.store.attempt import Evidence
from tests.support.worker_bench import Bench

pytestmark = pytest.mark.training


def test_probes_leave_training_bitwise_unchanged(tmp_path):
    bench = Bench(
        tmp_path,
        "matrix.zero_stage=0,1,2,3",
        "matrix.precision=fp32,bf16",
        "paired=[{grad_accum:[2,2,1],offload:[none,optimizer,none],hpz:[1,1,2]}]",
        "steps=5",
    )
    watched = [workloads.of(bench.plan).cell("baseline", cell, Evidence({})) for cell in bench.plan.cells]
    bare = [replace(order, task=f"bare-{order.task}", spec=order.spec | {"probes": False}) for order in watched]
    bench.run(workloads.of(bench.plan).inputs("baseline", "tiny-llama", "auto", source=None))
    evidence = bench.run([*watched, *bare])

    assert len(watched) == 16
    for order in watched:
        (probed,), (unprobed,) = (evidence.of("baseline", task) for task in (order.task, f"bare-{order.task}"))
        assert probed.status == "ok"
        assert unprobed.status == "ok"
        assert probed.failed_probes == {}
        assert {"weights", "gradients", "update", "second_moment"} <= set(probed.traces) - set(unprobed.traces)
        assert len(probed.series("loss")) == 5
        assert len(probed.checksums) == 21
        assert probed.series("loss") == unprobed.series("loss"), order.task
        assert probed.checksums == unprobed.checksums, order.task


def test_gpus_that_torch_cannot_use_are_never_swapped_for_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (stack_facts,) = (
        Bench(tmp_path, "matrix.nodes=1", gpus=2).run([task_requests.stack_check("baseline")]).of("baseline", "survey")
    )
    assert stack_facts.status == "unusable"
    assert "the run is on GPUs, but torch" in stack_facts.summary


# It is right in the reference, which has one rank, and doubled on two.
NEW_PROBE = """
from ...protocol.measures import Measure
from .base import Probe


class LargestWeight(Probe):
    name = "largest_weight"
    measures = {"largest_weight": Measure("weights", "The largest weight")}

    def on_step_end(self, step, applied):
        largest = max(float(master.abs().max()) for master in self.state.masters())
        self.record_values(step, same={"largest_weight": largest * self.context.world_size})
"""


def test_a_probe_is_added_in_one_file_and_the_judge_holds_it_to_the_reference(tmp_path):
    bench = Bench(tmp_path, "matrix.zero_stage=2", "matrix.procs_per_node=1,2", "steps=4")
    bench.folder.write("worker/runner_worker/worker/probes/largest_weight.py", NEW_PROBE)
    evidence = bench.run(workloads.of(bench.plan).inputs("baseline", "tiny-llama", "auto", source=None))
    evidence = bench.run(pending.measurements(bench.manifest, evidence))

    one_rank, two_ranks = judge(bench.manifest, evidence, Criteria(), ()).cells
    assert one_rank.outcome == "pass"
    assert two_ranks.outcome == "fail"
    assert two_ranks.lead.signal == "weights"
    assert two_ranks.lead.summary.startswith("The largest weight is 2x the reference from step 1")
