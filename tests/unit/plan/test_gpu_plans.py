"""What is planned for machines with GPUs."""

import functools
import json
from collections import Counter

import pytest

from runner.errors import UsageError
from runner.judge.references import ReferenceKey
from runner.plan import request, sizes
from runner.plan.axes import BUILT_IN
from runner.scheduler import forecast, run_setup, workloads
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder

ON_SLURM = ("launcher=slurm", "device=cuda", "procs_per_node=8")
MACHINES = {"1 GPU": ((), 1), "8 GPUs": ((), 8), "2 x 8 GPUs": (ON_SLURM, 0)}


@functools.cache
def planned(sweep, machine):
    arguments, gpus = MACHINES[machine]
    return request.read([f"+sweep={sweep}", "candidate.deepspeed=1.0", *arguments], gpus=gpus)


def cells(*arguments, gpus=2):
    return request.read(arguments, gpus=gpus).plan.cells


def zero(cell):
    return (cell.ds_config or {}).get("zero_optimization", {})


@pytest.mark.parametrize("machine", MACHINES)
def test_the_release_sweep_holds_tensor_parallel_hpz_and_overlap_cells_that_all_can_run(machine):
    plan = planned("release", machine).plan
    assert plan.runnable() == plan.cells
    assert {cell.axes["parallel"] for cell in plan.cells} == set(BUILT_IN["parallel"].choices)
    assert min(cell.ranks for cell in plan.cells) == 2
    assert any(1 < cell.axes["hpz"] < cell.ranks for cell in plan.cells)
    overlapping = {(zero(cell)["stage"], cell.axes["run_as"]) for cell in plan.cells if zero(cell).get("overlap_comm")}
    assert overlapping == {(stage, run_as) for stage in (1, 2, 3) for run_as in ("probed", "production")}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_full_sweep_has_no_cell_that_must_crash_or_that_does_nothing(machine):
    plan = planned("full", machine).plan
    seen = Counter()
    for cell in plan.runnable():
        model = plan.models[cell.model].config
        seen.update(f"{axis}={value}" for axis, value in cell.axes.items())
        assert cell.procs_per_node % cell.axes["hpz"] == 0, cell.id
        if cell.axes["attention"] == "flash":
            assert cell.axes["precision"] != "fp32", cell.id
        if cell.axes["quantize"] == "gradients":
            assert cell.nodes > 1, cell.id
        if cell.axes["quantize"] == "weights":
            assert model["hidden_size"] // cell.ranks % 8 == 0, cell.id
        if cell.axes["parallel"] in ("tp", "autotp"):
            assert model["num_key_value_heads"] % cell.ranks == 0, cell.id
    assert seen.keys() >= {"attention=flash", "quantize=gradients", "quantize=weights", "parallel=tp"}


def test_the_tensor_parallel_sweep_has_cells_on_nodes_with_more_gpus_than_heads():
    runnable = planned("tensor-parallel", "2 x 8 GPUs").plan.runnable()
    assert {(cell.axes["parallel"], cell.ranks) for cell in runnable} == {("tp", 2), ("autotp", 2)}


def test_the_release_sweep_forks_and_is_planned_in_under_an_hour_of_one_node(tmp_path):
    asked = planned("release", "2 x 8 GPUs")
    jobs = forecast.jobs(forecast.draft(asked, RunFolder(tmp_path), {}), 7200)
    assert run_setup.isolation(asked) == "fork"
    assert sum(job.nodes * job.seconds for job, _ in jobs if not job.timed) <= 50 * 60
    assert sum(job.nodes * job.seconds for job, _ in jobs) <= 60 * 60


def test_only_on_gpus_does_an_overlapping_cell_get_a_twin_that_runs_as_production_does():
    arguments = ("matrix.zero_stage=2", "matrix.overlap_comm=true,false", "matrix.scenario=resume")
    probed, twin, not_overlapping = cells(*arguments)
    assert twin.id == "tiny-llama-z2-n1-fp32-overlap_true-production"
    assert (twin.ds_config, twin.reference_group) == (probed.ds_config, probed.reference_group)
    assert zero(not_overlapping)["overlap_comm"] is False
    assert len(cells(*arguments, gpus=0)) == 2


def test_an_overlapping_cell_has_tensors_on_both_sides_of_its_buckets_size():
    bucket = zero(cells("matrix.zero_stage=2", "matrix.overlap_comm=true")[0])["reduce_bucket_size"]
    assert 64 * 32 <= bucket < 64 * 128


@pytest.mark.parametrize(("overlaps", "count"), [(True, 2), (False, 1)])
def test_a_users_config_gets_a_twin_if_it_overlaps(tmp_path, overlaps, count):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2, "overlap_comm": overlaps}}))
    assert [zero(cell)["overlap_comm"] for cell in cells(f"ds_config={tmp_path}/ds.json")] == [overlaps] * count


@pytest.mark.parametrize(
    ("arguments", "ids"),
    [
        (["command=python train.py {{ds_config}}"], ["command-z3-n1-fp32", "command-z3-n1-fp32-production"]),
        (["command=python train.py {{ds_config}}", "command.probes=false"], ["command-z3-n1-fp32"]),
        (["command=python train.py"], ["command-n1"]),
        (["command=python train.py", "matrix.run_as=production"], ["command-n1-production"]),
    ],
)
def test_a_command_gets_a_twin_where_it_is_known_to_overlap_and_its_control_is_probed(arguments, ids):
    plan = request.read(arguments, gpus=2).plan
    assert [cell.id for cell in plan.cells] == ids
    assert [control.as_production for control in plan.controls.values()] == [False]


def test_fp16_starts_from_a_lower_loss_scale_on_more_ranks():
    planned_cells = cells("matrix.precision=fp16", "matrix.zero_stage=2", "matrix.nodes=1,2", *ON_SLURM)
    assert [cell.ds_config["fp16"]["initial_scale_power"] for cell in planned_cells] == [13, 12]


def test_the_throughput_sweep_times_a_large_model_on_gpus_and_a_tiny_one_on_the_cpu():
    on_gpus, on_the_cpu = (request.read(["+sweep=throughput"], gpus=gpus).plan for gpus in (8, 0))
    first = on_gpus.cells[0]
    assert sizes.parameter_count(on_gpus.models[first.model]) > 2e8
    assert first.micro_batch * on_gpus.seq_len == 16384
    assert first.axes["precision"] == "bf16"
    assert on_the_cpu.cells[0].id == "tiny-llama-z1-n1-fp32"


@pytest.mark.parametrize(
    ("name", "off"),
    [("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "0"), ("USE_HUB_KERNELS", "NO"), ("CUDA_LAUNCH_BLOCKING", "0")],
)
def test_what_would_spoil_a_run_on_gpus_is_off_unless_the_user_turns_it_on(tmp_path, name, off):
    for arguments, value in (((), off), ((f"baseline.env.{name}=1",), "1"), ((f"site.env.{name}='1'",), "1")):
        asked = request.read(["matrix.zero_stage=2", *arguments], gpus=2)
        assert forecast.draft(asked, RunFolder(tmp_path), {}).variables("baseline")[name] == value


def test_one_repeat_of_the_reference_takes_the_fused_attention_kernel():
    for gpus in (2, 0):
        plan = request.read(["matrix.zero_stage=2"], gpus=gpus).plan
        key = ReferenceKey("reference", plan.cells[0].reference_group)
        repeats = [workloads.of(plan).reference("baseline", key, repeat, "") for repeat in range(1, 5)]
        assert {repeat.spec["attention"] for repeat in repeats} == {"eager", "sdpa"}


def test_a_large_checkpoint_may_take_longer_to_make_universal_than_to_load(tmp_path):
    asked = request.read(["matrix.scenario=resume", "matrix.resume_from=step,universal"])
    dispatcher = forecast.draft(asked, RunFolder(tmp_path), {})
    evidence = Evidence({}, inputs={"inputs/weights.tiny-llama": {"parameters": 7e9}})
    tasks = [workloads.of(asked.plan).cell("baseline", cell, evidence) for cell in asked.plan.cells]
    assert [dispatcher._start_limit_s(task, evidence) // 60 for task in tasks] == [9, 58]


def test_production_is_refused_for_a_scenario_that_only_the_probes_can_judge():
    plan = request.read(["matrix.run_as=production", "matrix.scenario=train,init"], gpus=2).plan
    assert [cell.axes["scenario"] for cell in plan.cells] == ["train"]
    assert "needs run_as=probed" in plan.skipped[0].reason


def test_a_sweeps_value_by_device_takes_exactly_two(config_dir):
    folder = config_dir(sweep__mine="steps: ${by_device:4}\nmatrix: {zero_stage: [2]}")
    with pytest.raises(UsageError, match=r"by_device:CPU,GPU"):
        request.read(["+sweep=mine"], [folder])
