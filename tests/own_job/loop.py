"""A hand-written loop that knows nothing of the runner, nor of transformers. It trains until it is stopped."""

import argparse
import itertools
import os
import sys
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("engine", help="plain, ddp, fsdp, fsdp2, accelerate, deepspeed, closure, fp16 or compiled")
parser.add_argument("--config")
parser.add_argument("--out", type=Path)
parser.add_argument("--steps", type=int)
parser.add_argument("--unseeded", action="store_true")
options = parser.parse_args()
rank = int(os.environ.get("RANK", 0))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 24)
        self.body = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 24), nn.LayerNorm(24))
        self.head = nn.Linear(24, 5)

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)).mean(1))


if not options.unseeded:
    torch.manual_seed(0)
teacher = Classifier().eval()  # a second model, which is not trained
model = Classifier()
if not options.unseeded:
    torch.manual_seed(1 + rank)

if options.engine in ("ddp", "fsdp", "fsdp2"):
    torch.distributed.init_process_group("gloo")
if options.engine == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif options.engine == "compiled":
    model = torch.compile(model, backend="aot_eager", fullgraph=True)
elif options.engine == "fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
elif options.engine == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled=options.engine == "fp16")
if options.engine == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, optimizer)
elif options.engine == "deepspeed":
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # on a CPU, it would take a minute to compile
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=options.config)


def compute_loss():
    tokens = torch.randint(0, 50, (8, 6))
    with torch.no_grad():
        labels = teacher(tokens).argmax(1)
    with torch.autocast("cpu", torch.float16, enabled=options.engine == "fp16"):
        return nn.functional.cross_entropy(model(tokens), labels)


def go_backward():
    optimizer.zero_grad()
    loss = compute_loss()
    if options.engine == "accelerate":
        accelerator.backward(loss)
    else:
        scaler.scale(loss).backward()
    return loss


for _ in itertools.islice(itertools.count(), options.steps):
    if options.engine == "deepspeed":
        model.backward(compute_loss())
        model.step()
    elif options.engine == "closure":
        optimizer.step(closure=go_backward)
    else:
        go_backward()
        scaler.step(optimizer)
        scaler.update()

if options.out and options.engine == "deepspeed":
    model.save_checkpoint(options.out)
elif options.out:
    state = model.state_dict()
    if rank == 0:
        torch.save({"model": state, "optimizer": optimizer.state_dict(), "options": options}, options.out / "last.pt")
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
