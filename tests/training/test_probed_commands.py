"""The probes inside scripts that know nothing of the runner, on real stacks."""

import json
import shutil

import pytest

from benchmarks import recipes
from tests.support.real_runs import INJECTOR, blocking, qualify

pytestmark = pytest.mark.training
FEW_RUNS = ("command.repeats=1", "confirm=false", "diagnose=false")
OTHER_KERNELS = "candidate.env.ATEN_CPU_CAPABILITY=default"
DS_CONFIG = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"reduce_bucket_size": 5000}}


def faults(*names):
    return f"candidate.injected-faults={INJECTOR}", f"candidate={{env:{{INJECTED_FAULT:{json.dumps(names)}}}}}"


@pytest.fixture
def job(tmp_path):
    """Runs in a copy of the scripts, which a test may edit."""
    folder = shutil.copytree(recipes.SCRIPTS, tmp_path / "job")
    zero = DS_CONFIG["zero_optimization"] | {"stage": 2, "allgather_bucket_size": 5000}
    (folder / "loop.json").write_text(json.dumps(DS_CONFIG | {"zero_optimization": zero}))

    def run(*arguments, out="run"):
        return qualify(tmp_path / out, *arguments, cwd=folder)

    def edit(name, old, new):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))

    run.folder = folder
    run.edit = edit
    return run


def test_an_endless_unseeded_loop_is_cut_short_seeded_and_judged_without_a_log(job):
    faulty = "\nif os.environ.get('FAULT'):\n    model.module.head.bias.register_hook(torch.zeros_like)\noptimizer = "
    job.edit("loop.py", "\noptimizer = ", faulty)
    candidates = (OTHER_KERNELS, "candidate={env:{FAULT:['','1']}}")
    finished = job("command=python loop.py ddp --unseeded", "steps=5", *candidates, *FEW_RUNS)
    healthy, frozen = finished.cells
    assert healthy["outcome"] == "pass", finished.stdout
    assert healthy["ran"] == "DDP, in fp32, on 2 ranks"
    assert blocking(frozen)[0]["tensors"] == ["head.bias"]


@pytest.mark.slow
def test_every_kind_of_loop_is_found_and_passes_on_other_kernels(job):
    engines = {"fsdp": "FSDP", "fsdp2": "FSDP2", "accelerate": "DDP", "closure": "plain PyTorch"}
    engines |= {"fp16": "plain PyTorch, in fp16", "compiled": "plain PyTorch"}
    finished = job(
        "command=python loop.py {{engine}}", f"matrix.engine={','.join(engines)}", "steps=8", OTHER_KERNELS, *FEW_RUNS
    )
    assert finished.status == 0, finished.stdout
    for engine, ran in engines.items():
        assert finished.cell(engine=engine)["ran"].startswith(f"{ran},")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "python loop.py ddp --steps 6 --out {out}",
        "python train.py --deepspeed {{{{ds_config}}}} --output_dir {out} --bf16 true",
    ],
)
def test_the_probes_leave_the_saved_weights_bitwise_equal(job, tmp_path, command):
    config = ("ds_config=zero2.json", "matrix.zero_stage=3") if "deepspeed" in command else ()
    saved = {}
    for probes in ("true", "false"):
        (weights := tmp_path / "weights").mkdir()
        finished = job(
            f"command={command.format(out=weights)}",
            f"command.probes={probes}",
            "command.repeats=0",
            *config,
            out=probes,
        )
        assert bool(finished.cell()["ran"]) == (probes == "true"), finished.stdout
        saved[probes] = [
            path.read_bytes() for pattern in ("last.pt", "*_optim_states.pt") for path in sorted(weights.rglob(pattern))
        ]
        shutil.rmtree(weights)
    assert saved["true"]
    assert saved["true"] == saved["false"]


@pytest.mark.slow
def test_a_zero_checkpoint_is_held_to_the_live_weights_and_no_saved_file_is_run(job, tmp_path):
    spoils = f"""
class RunsCode:
    def __reduce__(self):
        return os.system, ("touch {tmp_path}/unpickled",)
if options.out and rank == 0:
    torch.save([RunsCode()], options.out / "extra.pt")
if os.environ.get("FAULT"):
    path = next(options.out.glob(f"*/*zero_pp_rank_{{rank}}_*_optim_states.pt"))
    content = torch.load(path, weights_only=False)
    state = content["optimizer_state_dict"]
    (state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"])[0].data[0] += 1e-3
    torch.save(content, path)
if torch.distributed.is_initialized():
"""
    job.edit("loop.py", "\nif torch.distributed.is_initialized():\n", spoils)
    command = "command=python loop.py deepspeed --config loop.json --steps 4 --out {{output_dir}}"
    finished = job(command, "ds_config=loop.json", "matrix.zero_stage=2,3", "candidate.env.FAULT=1", *FEW_RUNS)
    for cell in finished.cells:
        (finding,) = blocking(cell)
        assert "they are not the weights that it trained" in finding["summary"]
        assert finding["tensors"][0] == "embedding.weight"
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.slow
def test_faults_that_trls_log_hides_are_named_under_accelerate_launch(job):
    expected = {
        "gradients_1_percent_high": ["Gradient norm is 1.01x the baseline"],
        "one_lora_module_without_gradients": ["layers.1.self_attn.v_proj.lora_B"],
        "steps_2_4_times_as_long+holds_300_mb_more+adapter_saved_empty": [
            "they are missing",
            "A step takes",
            "host memory",
        ],
        "deepspeed_silently_off": ["DeepSpeed is off: it ran DDP"],
    }
    finished = job(
        *recipes.ACCELERATE, *recipes.TRL_PINS, "steps=12", *faults(*expected), "confirm=false", "diagnose=false"
    )
    for cell, texts in zip(finished.cells, expected.values(), strict=True):
        assert cell["outcome"] == "regression"
        assert texts[0] in blocking(cell)[0]["summary"]
        for text in texts:
            assert text in " ".join(finished.stdout.split())


@pytest.mark.slow
def test_an_upgrade_qualifies_through_dpo_whose_frozen_model_is_not_taken_for_the_trained_one(job):
    finished = job(*recipes.TRL, *recipes.TRL_UPGRADE, "matrix.method=dpo", "matrix.zero_stage=3", "steps=6", *FEW_RUNS)
    assert finished.status == 0, finished.stdout
    assert finished.cell()["ran"].startswith("DeepSpeed at ZeRO stage 3")


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["trl", pytest.param("llamafactory", marks=pytest.mark.long)])
def test_gradients_that_a_real_release_loses_are_caught(job, tool):
    if tool == "trl":
        recipe = (*recipes.TRL, *recipes.TRL_PINS, "matrix.method=sft")
    else:
        recipe = (*recipes.llamafactory(job.folder), "matrix.grad_accum=4")
    finished = job(*recipe, "baseline.deepspeed=0.17.5", "candidate.deepspeed=0.18.2", "steps=4", *FEW_RUNS)
    first = blocking(finished.cell())[0]
    assert first["signal"] == "grad_norm"
    assert first["step"] == 1
    assert first["observed"] < 0.8 * first["expected"]


@pytest.mark.slow
def test_a_resume_that_loses_the_optimizers_state_blocks_under_deepspeeds_launcher(job):
    loses_it = """
if os.environ.get("FAULT"):
    load = deepspeed.DeepSpeedEngine.load_checkpoint
    without_it = {"load_optimizer_states": False}
    deepspeed.DeepSpeedEngine.load_checkpoint = lambda *given, **named: load(*given, **named | without_it)
trainer.train("""
    job.edit("train.py", "\ntrainer.train(", loses_it)
    job.edit("train.py", "import sys\n", "import os\nimport sys\n")
    line = f"{recipes.ISOLATED} deepspeed --num_gpus 2 --no_local_rank train.py --deepspeed zero2.json"
    line += " --output_dir {{output_dir}} --max_steps 1000 --save_steps {{resume_step}}"
    resume = f"command.resume={line} --resume_from_checkpoint {{{{output_dir}}}}/checkpoint-{{{{resume_step}}}}"
    candidates = ("candidate={env:{FAULT:['','1']}}", "candidate.env.IDLE=1")
    finished = job(
        f"command={line}", resume, "command.per=node", "ds_config=zero2.json", "steps=6", *candidates, *FEW_RUNS
    )
    healthy, faulty = finished.cells
    assert healthy["outcome"] == "pass", finished.stdout
    assert {finding["signal"] for finding in blocking(faulty)} == {"resume"}


@pytest.mark.slow
def test_a_command_is_timed_in_pairs(job):
    job.edit("loop.py", "def compute_loss():\n", "def compute_loss():\n    time.sleep(float(os.environ['PAUSE']))\n")
    job.edit("loop.py", "import sys\n", "import sys\nimport time\n")
    pauses = ("baseline.env.PAUSE=0.05", "candidate.env.PAUSE=0.065")
    timing = "timing={enabled:true,steps:5,warm_up:1,repeats:3}"
    finished = job("command=python loop.py plain", "procs_per_node=1", "steps=4", timing, *pauses, *FEW_RUNS)
    ratio = finished.cell()["ratios"][0]
    assert (ratio["measure"], ratio["pairs"]) == ("step_time", 3), finished.stdout
    assert ratio["interleaved"], finished.cell()["notes"]
    assert finished.cell()["stacks"]["candidate"]["costs"]["python_calls"] > 0


PREFETCHER = """import queue, threading, time
batches = queue.Queue(2)
def prefetch():
    while True:
        time.sleep(0.05)
        batches.put(None)
threading.Thread(target=prefetch, daemon=True).start()
def compute_loss():
    batches.get()
"""


@pytest.mark.slow
def test_a_command_that_prefetches_while_it_waits_is_timed_in_whole_runs(job):
    job.edit("loop.py", "def compute_loss():\n", PREFETCHER)
    timing = "timing={enabled:true,steps:12,warm_up:3,repeats:3}"
    finished = job(
        "command=python loop.py plain", "procs_per_node=1", "steps=4", timing, "candidate.env.A=1", *FEW_RUNS
    )
    assert finished.cell()["ratios"][0]["interleaved"] is False, finished.stdout
    assert "go on working while it waits" in " ".join(finished.cell()["notes"])


@pytest.mark.slow
def test_a_command_that_runs_as_production_does_is_held_to_its_probed_run(job):
    line = "command=test {{run_as}} = production || export INJECTED_FAULT=; "  # as a race would, it hides from probes
    line += "python train.py --deepspeed zero2.json --output_dir {{output_dir}} --max_steps 1000"
    candidates = faults("", "momentum_lost_at_one_step")
    finished = job(line, "ds_config=zero2.json", "matrix.run_as=production", "steps=12", *candidates, *FEW_RUNS)
    healthy, faulty = finished.cells
    assert healthy["outcome"] == "pass", finished.stdout
    assert healthy["stacks"]["candidate"]["missing"] == []
    assert faulty["outcome"] == "regression"
    assert "update" in {finding["signal"] for finding in blocking(faulty)}
    assert not any("The stacks differ" in finding["summary"] for finding in faulty["findings"])
