"""Trains saved models under ZeRO-3 and in plain PyTorch, with nothing of the runner's, and says how they differ.

    STACK_PYTHON benchmarks/plain_zero3.py AUTO_CLASS:WEIGHTS_FOLDER:ROWS_FILE ...

For each model it prints a line of JSON: its folder, and the fault, which is null if there is none.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import deepspeed
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations import HfDeepSpeedConfig

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # takes a minute to compile, and plays no part

RANKS = 2
MICRO_BATCH = 2
STEPS = 4
TOLERANCE = 1e-3  # of the largest value of its kind. Rounding is a hundred times less
HUNG_AFTER_S = 60
CONFIG = {"train_micro_batch_size_per_gpu": MICRO_BATCH, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
CONFIG["zero_optimization"] |= {"reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}


def micro_batch(rows, step, rank):
    """A mark at the end of a column's name says that its rows are concatenated, along their first or last axis."""
    first = (step * RANKS + rank) * MICRO_BATCH
    batch = {}
    for name, column in rows.items():
        split, _, name = name.partition(".")
        column = column[first : first + MICRO_BATCH]
        if name.endswith("+"):
            column = column.flatten(0, 1)
        elif name.endswith("|"):
            column = torch.cat(list(column), dim=-1)
        if split == "train":
            batch[name.rstrip("+|")] = column
    return batch


def load(auto_class, folder):
    model = getattr(transformers, auto_class).from_pretrained(folder)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        experts = getattr(module, "experts", None)
        is_a_container = type(experts).__name__.endswith(("ModuleList", "ModuleDict", "Experts"))
        if is_a_container and any("." in name for name, _ in experts.named_parameters()):
            deepspeed.utils.set_z3_leaf_modules(model, [type(module)])
    return model.train()


def differing(kind, observed, expected):
    largest = max(tensor.abs().max() for tensor in expected.values() if tensor.numel())
    for name, tensor in expected.items():
        if observed[name] is None:
            return f"the {kind} {name} is missing"
        if not torch.allclose(
            observed[name], tensor, rtol=0, atol=0 if kind == "loaded weight" else TOLERANCE * largest
        ):
            return f"the {kind} {name} differs"
    return None


def compare(auto_class, folder, rows, rank):
    """No step changes the weights, so each one compares the same model on other rows."""
    plain = load(auto_class, folder)
    integration = HfDeepSpeedConfig(CONFIG)  # while it lives, a model is loaded under zero.Init
    model = load(auto_class, folder)
    del integration
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

    weights = {}
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            weights[name] = parameter.detach().clone()
    if fault := differing("loaded weight", weights, dict(plain.named_parameters())):
        return fault

    for step in range(STEPS):
        plain.zero_grad()
        for other in range(RANKS):
            (plain(**micro_batch(rows, step, other)).loss / RANKS).backward()
        engine.backward(engine(**micro_batch(rows, step, rank)).loss)
        expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
        gradients = {name: deepspeed.utils.safe_get_full_grad(model.get_parameter(name)) for name in expected}
        if fault := differing("gradient of", gradients, expected):
            return fault
        engine.step()
    return None


def run_rank(case, rank, scratch):
    with (scratch / f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    deepspeed.init_distributed("gloo")
    auto_class, folder, rows_file = case.split(":")
    try:
        fault = compare(auto_class, folder, load_file(rows_file), rank)
    except Exception as error:
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
    (scratch / f"{rank}.json").write_text(json.dumps(fault))
    if not fault:
        torch.distributed.barrier()
    os._exit(0)


def fault_of(case, scratch):
    """The one that was met first. A rank's exit can make the other one fail too."""
    ranks = [
        multiprocessing.get_context("fork").Process(target=run_rank, args=(case, rank, scratch))
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(HUNG_AFTER_S)
    exit_codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    if signals := [-code for code in exit_codes if code and code < 0]:
        return f"a rank was ended by signal {signals[0]}"
    answers = sorted(scratch.glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    fault = next(filter(None, (json.loads(path.read_text()) for path in answers)), None)
    return fault or ("a rank hangs" if None in exit_codes else None)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({"weights": case.split(":")[1], "fault": fault_of(case, Path(scratch))}), flush=True)
