"""One cell as an ordinary torchrun script, which knows nothing of the runner. It prints its steps' times as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")

import deepspeed
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig


def main(cell: dict, before_step: Callable[[int], None] = lambda step: None) -> None:
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # as the runner does: it takes a minute to build
    deepspeed.init_distributed("gloo")
    config, rank, ranks = cell["ds_config"], torch.distributed.get_rank(), torch.distributed.get_world_size()
    integration = HfDeepSpeedConfig(config)
    model = AutoModelForCausalLM.from_pretrained(cell["weights"], attn_implementation=cell["attention"]).train()
    model.config.use_cache = False
    if cell["checkpointing"] != "none":
        model.gradient_checkpointing_enable({"use_reentrant": cell["checkpointing"] == "reentrant"})
    groups = [
        {"params": [one for name, one in model.named_parameters() if ("norm" in name) == norm], "weight_decay": decay}
        for norm, decay in ((False, cell["weight_decay"]), (True, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=cell["lr"], betas=(cell["beta1"], cell["beta2"]))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1.0, (done + 1) / 3))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)
    batches = load_file(f"{cell['batches']}/rows.safetensors")["train.input_ids"].split(cell["global_batch"])

    times = []
    for step in range(cell["steps"]):
        before_step(step)
        began = time.perf_counter()
        for rows in batches[step % len(batches)].split(cell["micro_batch"])[rank::ranks]:
            loss = engine(input_ids=rows, labels=rows).loss
            value = loss.item()
            engine.backward(loss)
            engine.step()
        times.append(time.perf_counter() - began)
    if rank == 0:
        print(json.dumps({"loss": value, "times": times}))
    torch.distributed.barrier()
    del integration


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
