import json
import subprocess
import sys

import pytest

from runner.errors import UsageError
from runner.plan import request


def plan(*arguments, config_dir=None, gpus=0):
    return request.read(arguments, [config_dir] if config_dir else [], gpus).plan


def points(planned, *names):
    return [tuple(cell.axes[name] for name in names) for cell in planned.cells]


def test_the_hpz_sweep_is_stage_3_with_hpz_off_and_on_over_one_node_and_two(cli):
    status, out, _ = cli("plan", "+sweep=hpz", "--json")
    printed = json.loads(out)
    assert status == 0
    assert printed["skipped"] == []
    assert [cell["id"] for cell in printed["cells"]] == [
        "tiny-llama-z3-n1-fp32",
        "tiny-llama-z3-n2-fp32",
        "tiny-llama-z3-hpz2-n1-fp32",
        "tiny-llama-z3-hpz2-n2-fp32",
    ]
    config = printed["cells"][3]["ds_config"]
    assert config["zero_optimization"]["zero_hpz_partition_size"] == 2
    assert config["train_batch_size"] == 16
    assert config["train_micro_batch_size_per_gpu"] == 4


@pytest.mark.parametrize(("sweep", "cells"), [("zero", 16), ("offload", 20)])
def test_shipped_sweeps_plan_without_skips(sweep, cells):
    planned = plan(f"+sweep={sweep}")
    assert len(planned.cells) == cells
    assert planned.skipped == []


def test_every_cell_has_the_same_global_batch_whatever_its_ranks_and_accumulation():
    planned = plan("matrix.nodes=1,2,3", "matrix.grad_accum=[1,4]")
    for cell in planned.cells:
        assert cell.micro_batch * cell.axes["nodes"] * 2 * cell.axes["grad_accum"] == 48
    assert len({cell.reference_group for cell in planned.cells}) == 1


def test_a_named_micro_batch_is_kept_and_each_global_batch_gets_its_own_reference():
    planned = plan("matrix.nodes=1,2", "micro_batch=3")
    assert [(cell.micro_batch, cell.global_batch) for cell in planned.cells] == [(3, 6), (3, 12)]
    assert len({cell.reference_group for cell in planned.cells}) == 2


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["matrix.zero_stage=2", "matrix.hpz=2"], "hpZ needs stage 3"),
        (
            ["matrix.hpz=3", "matrix.nodes=2"],
            "does not divide the 4 ranks of nodes=2 x procs_per_node=2. Use 1, 2 or 4",
        ),
        (["matrix.hpz=4"], "does not divide the 2 ranks"),
        (["matrix.zero_stage=1", "matrix.offload=param"], "needs stage 3"),
        (["matrix.zero_stage=2", "matrix.offload=all"], "needs stage 3"),
        (["matrix.zero_stage=0", "matrix.offload=optimizer"], "does nothing at zero_stage=0"),
        (["matrix.grad_accum=3", "global_batch=8"], "Use a multiple of 6"),
    ],
)
def test_combinations_that_cannot_work_are_skipped_with_the_reason(arguments, reason):
    planned = plan(*arguments)
    assert planned.cells == []
    assert reason in planned.skipped[0].reason


def test_hpz_node_is_the_ranks_of_one_node_and_is_not_run_twice():
    assert points(plan("matrix.hpz=[2,node,4]", "procs_per_node=4"), "hpz") == [(2,), (4,)]


PAIRED = """
# A comment above the header would disable it in plain Hydra.
# @package _global_
steps: "7"
candidate:
matrix: {zero_stage: [2, 3]}
paired:
  - {nodes: [1, 2], grad_accum: [4, 2]}
exclude:
  - {zero_stage: 2, nodes: ">1"}
include:
  - {zero_stage: 3, hpz: 2}
"""


def test_a_sweep_has_paired_axes_exclusions_and_extra_cells(config_dir):
    planned = plan("+sweep=mine", config_dir=config_dir(sweep__mine=PAIRED))
    assert points(planned, "zero_stage", "nodes", "grad_accum", "hpz") == [
        (2, 1, 4, 1),
        (3, 1, 4, 1),
        (3, 2, 2, 1),
        (3, 1, 4, 2),
    ]
    assert planned.steps == 7


def test_the_command_line_narrows_pairs_and_extra_cells_and_wins_over_the_sweep(config_dir):
    folder = config_dir(sweep__mine=PAIRED)
    planned = plan("steps=9", "+sweep=mine", "matrix.nodes=2", config_dir=folder)
    assert points(planned, "nodes", "grad_accum", "hpz") == [(2, 2, 1), (2, 2, 2)]
    assert planned.steps == 9
    unpaired = plan("+sweep=mine", "matrix.nodes=4", config_dir=folder)
    assert points(unpaired, "nodes", "grad_accum", "hpz") == [(4, 4, 1), (4, 2, 1), (4, 4, 2)]


def test_users_add_models_and_sites_and_can_replace_a_shipped_sweep(config_dir):
    folder = config_dir(
        sweep__hpz="defaults: [zero, _self_]\nmatrix: {model: wide, zero_stage: 1, precision: bf16}",
        model__wide="defaults: [tiny-llama, _self_]\nconfig: {hidden_size: 96}\nbucket_size: 5e4",
        site__lab="procs_per_node: 4",
    )
    planned = plan("+sweep=hpz", "site=lab", config_dir=folder)
    assert [cell.id for cell in planned.cells] == ["wide-z1-n1-bf16", "wide-z1-n1-bf16-ga4"]
    assert planned.models["wide"].config["hidden_size"] == 96
    assert planned.cells[0].ranks == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sweep_saved_on_windows_reads_like_a_clean_one(config_dir, encoding):
    clean = plan("+sweep=mine", config_dir=config_dir(sweep__mine=PAIRED))
    saved = PAIRED.replace("\n", "\r\n").encode(encoding)
    assert plan("+sweep=mine", config_dir=config_dir(sweep__mine=saved)) == clean


def test_pins_and_paths_stay_text():
    requested = request.read(
        [
            "+sweep=hpz",
            "baseline.transformers=5.10",
            "baseline.Some_Package=git+https://example.org/a.git@b#subdirectory=c",
            "candidate.deepspeed=0.18.0,0.18.10",
            "candidate.env.NCCL_IB_HCA=mlx5_0,mlx5_1",
            "out=~/résultats (1)/${x}",
        ]
    )
    baseline, *candidates = requested.sides
    assert baseline.pins == {"transformers": "5.10", "some-package": "git+https://example.org/a.git@b#subdirectory=c"}
    assert [side.pins["deepspeed"] for side in candidates] == ["0.18.0", "0.18.10"]
    assert candidates[0].env == {"NCCL_IB_HCA": "mlx5_0,mlx5_1"}
    assert requested.settings.out == "~/résultats (1)/${x}"


def test_gpus_are_used_where_present_and_shared_among_simulated_nodes():
    planned = plan("+sweep=hpz", gpus=8)
    assert planned.device == "cuda"
    assert planned.procs_per_node == 4
    crowded = plan("+sweep=hpz", "procs_per_node=2", "ranks_per_gpu=1", "matrix.run_as=probed", gpus=2)
    assert [cell.cannot_run is None for cell in crowded.cells] == [True, False, True, False]
    assert plan("+sweep=hpz", "device=cpu", gpus=8).device == "cpu"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+sweep=hzp"], "Did you mean hpz?"),
        ([], "No sweep was named"),
        (["+sweep=hpz", "matrix.zero_stag=1"], "Did you mean matrix.zero_stage?"),
        (["+sweep=hpz", "matrix.precision=bf17"], "Did you mean bf16?"),
        (["+sweep=hpz", "matrix.zero_stage=4"], "Choose from: 0, 1, 2, 3"),
        (["+sweep=hpz", "matrix.nodes=0"], "whole number from 1"),
        (["+sweep=hpz", "matrix.nodes=[]"], "has no values"),
        (["+sweep=hpz", "matrix.model=tiny-lama"], "Did you mean tiny-llama?"),
        (["+sweep=hpz", "step=3"], "Did you mean steps?"),
        (["+sweep=hpz", "steps=many"], "steps='many' is not valid"),
        (["+sweep=hpz", "steps=3,4"], "The config cannot be read"),
        (["+sweep=hpz", "recipe.beta=1"], "Did you mean recipe.beta"),
        (["+sweep=hpz", "bands.los=0.1"], "Did you mean bands.loss?"),
        (["+sweep=hpz", "isolation=frok"], "Did you mean fork?"),
        (["+sweep=hpz", "launcher=locl"], "Did you mean local?"),
        (["+sweep=hpz", "hpz=2"], "Did you mean matrix.hpz=2?"),
        (["+sweep=hpz", "candidate=0.18.3"], "candidate.PACKAGE=0.18.3"),
        (["+sweep=hpz", "candidate.deepspeed="], "has no value"),
        (["+sweep=hpz", "candidate.deepspeed=newest"], "is not a pin"),
        (["+sweep=hpz", "candidate.deepspeed=./nowhere"], "does not exist"),
        (["+sweep=hpz", "baseline.deepspeed=0.18.2,0.18.3"], "there is one baseline"),
        (["+sweep=hpz", "baseline.python=/nowhere/python"], "is not a Python interpreter"),
        (["+sweep=hpz", "waivers=nowhere.yaml"], "cannot be read"),
        (["+sweep=hpz", "device=cuda"], "shows no GPU"),
        (["+sweep=hpz", "matrix.hpz=3"], "No cell of this matrix can run"),
        (["+sweep=hpz", "out=/proc/nowhere"], "cannot be written"),
        (["+sweep=hpz", "--config-dir", "nowhere"], "is not a folder"),
        (["pln", "+sweep=hpz"], "Did you mean plan?"),
    ],
)
def test_bad_input_gets_exit_2_and_a_hint_and_leaves_nothing(cli, tmp_path, arguments, message):
    status, _, err = cli(*arguments)
    assert status == 2
    assert message in err
    assert "Traceback" not in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matrix: {hpz: [off, 2]}", "booleans"),
        ("matrix: {hpz: [1]}\nbaseline: {transformers: 5.10}", "Quote it"),
        ("matrix: {hpz: [1, 2}", "mine.yaml"),
        ("matrix: {hpz: 1}\nmatrix: {hpz: 2}", "duplicate key"),
        ("", "names no axis"),
        ("matrix: {hpz: 1}\nsteps: yes", "steps='True' is not valid"),
        ("matrix: {hpz: 1}\nbaseline:\n  deepspeed:", "baseline.deepspeed has no value"),
        ("matix: {hpz: [1]}", "Did you mean matrix?"),
        ("paired: [{nodes: [1, 2], hpz: [2]}]", "nodes has 2, hpz has 1"),
        ("matrix: {nodes: 1}\nexclude: [{node: 1}]", "Did you mean exclude.nodes?"),
    ],
)
def test_a_mistake_in_a_sweep_file_is_named(config_dir, text, message):
    with pytest.raises(UsageError, match=message.replace("?", r"\?")):
        plan("+sweep=mine", config_dir=config_dir(sweep__mine=text))


def test_a_folder_that_holds_other_files_is_left_alone(cli, tmp_path):
    (tmp_path / "report.md").write_text("mine")
    status, _, err = cli("+sweep=hpz", f"out={tmp_path}")
    assert status == 2
    assert (tmp_path / "report.md").read_text() == "mine"
    assert "not a run" in err


def test_the_controller_starts_without_the_libraries_under_test():
    blocked = "import sys; sys.modules.update(torch=None, deepspeed=None, transformers=None); import runner.cli.run"
    subprocess.run([sys.executable, "-c", blocked], check=True)


def test_no_library_may_swap_an_offloaded_cells_optimizer_for_another():
    cells = request.read(["matrix.offload=optimizer", "matrix.optimizer=adamw,deepspeed"]).plan.cells
    assert [cell.ds_config["zero_force_ds_cpu_optimizer"] for cell in cells] == [False, False]


def test_a_sides_own_site_brings_its_variables_and_image_and_nothing_else(config_dir):
    new = "{env: {NCCL_ALGO: Tree}, containers: {base: 'example.org/new:1'}}"
    folder = config_dir(site__new=new, site__far="{slurm: {partition: far}}")
    candidate = request.read(["+sweep=hpz", "candidate.site=new"], [folder]).sides[1]
    assert candidate.named == {"image": "example.org/new:1", "env.NCCL_ALGO": "Tree"}
    with pytest.raises(UsageError, match=r"differs from the run's site in slurm.*`compare`"):
        request.read(["+sweep=hpz", "candidate.site=far"], [folder])
