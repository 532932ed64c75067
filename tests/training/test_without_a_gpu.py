"""The worker's code for GPUs, on a stand-in device and with real DeepSpeed. tests/gpu has the runs on a real one."""

import json
import os
import subprocess

import pytest

from benchmarks.harness import OFF_THE_NETWORK
from runner.judge.references import ReferenceKey
from runner.scheduler import workloads
from runner.store.attempt import Evidence
from tests.support.real_runs import ROOT
from tests.support.worker_bench import Bench

pytestmark = pytest.mark.training
CELLS = {
    "offloaded": "{zero_stage:3,offload:all,precision:bf16}",
    "production": "{zero_stage:2,overlap_comm:true,run_as:production}",
    "generating": "{zero_stage:0,scenario:generate}",
    "stage 1": "{zero_stage:1,precision:bf16,grad_accum:2}",
    "padded": "{zero_stage:2,offload:optimizer,rows:padded}",
    "hpz": "{zero_stage:3,hpz:2,scenario:eval_first}",
    "two models": "{zero_stage:3,scenario:two_models}",
    "ddp": "{parallel:ddp,rows:packed}",
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    made = Bench(tmp_path_factory.mktemp("bench"), f"only=[{','.join(CELLS.values())}]", "steps=4")
    made.run(workloads.of(made.plan).inputs("baseline", "tiny-llama", "auto", source=None))
    return made


def spec_of(bench, name, of_reference=False):
    cell = bench.plan.cells[list(CELLS).index(name)]
    workload = workloads.of(bench.plan)
    if of_reference:
        return workload.reference("baseline", ReferenceKey("reference", cell.reference_group), 0, "").spec
    return workload.cell("baseline", cell, Evidence({})).spec


def in_the_stack(bench, *arguments, **variables):
    usual = {"PYTHONPATH": str(ROOT), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    command = [*OFF_THE_NETWORK, bench.python, "-m", *map(str, arguments)]
    environment = os.environ | usual | meeting | variables
    done = subprocess.run(command, cwd=bench.folder.path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


def on_the_stand_in(bench, folder, spec):
    """Returns rank 0's records. transformers' hub kernels refuse this device, which the reference must survive."""
    folder.mkdir(exist_ok=True)
    (folder / "spec.json").write_text(json.dumps(spec))
    as_on_gpus = workloads.of(bench.plan.model_copy(update={"device": "cuda"})).variables()
    ranks, variables = (1, {"USE_HUB_KERNELS": "YES"}) if spec["driver"] == "reference" else (2, as_on_gpus)
    in_the_stack(bench, "tests.in_stack.train_on_a_stand_in_device", folder, ranks, **variables)
    return [json.loads(line) for line in (folder / "rank-0.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "of_reference"),
    [
        ("offloaded", False),
        ("generating", True),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in list(CELLS)[1:]),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("offloaded", "two models", "ddp")),
    ],
)
def test_every_tensor_is_on_the_device_that_it_needs(bench, tmp_path, name, of_reference):
    records = on_the_stand_in(bench, tmp_path, spec_of(bench, name, of_reference))
    assert [record for record in records if record["kind"] == "probe_failed"] == []
    assert [record["step"] for record in records if "loss" in record.get("mean", {})] == [1, 2, 3, 4]
    assert {"weights", "update", "second_moment"} <= {record.get("measure") for record in records}


@pytest.mark.slow
def test_in_production_the_worker_reads_nothing_back_between_steps(bench, tmp_path):
    reads = []
    for steps in (2, 4):
        records = on_the_stand_in(bench, tmp_path / str(steps), spec_of(bench, "production") | {"steps": steps})
        first_loss = next(index for index, record in enumerate(records) if "loss" in record.get("mean", {}))
        assert sum("applied" in record.get("same", {}) for record in records[:first_loss]) == steps
        reads.append(records[-1]["read_by_the_worker"])
    assert reads[1] - reads[0] == 2 * 2  # each further step's loss and norm, once training is over


def test_modes_delays_forking_and_the_probes_chunks(bench):
    spec = spec_of(bench, "generating", of_reference=True)
    in_the_stack(bench, "unittest", "tests.in_stack.gpu_behaviour", SPEC=json.dumps(spec))
