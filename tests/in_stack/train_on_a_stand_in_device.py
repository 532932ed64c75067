"""Runs the training task whose spec is in a folder on the stand-in device, with each rank a forked process."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.multiprocessing
from deepspeed.accelerator import get_accelerator

from runner.protocol.placement import Placement
from runner.protocol.records import Recorder
from runner.worker.compat import patches
from runner.worker.context import Context
from runner.worker.tasks import training
from tests.in_stack.stand_in_device import NAME, StandInDevice


def give_deepspeed_the_device():
    patches.apply("cpu")
    accelerator = get_accelerator()
    accelerator.device_name = accelerator.current_device_name = accelerator.current_device = lambda index=None: NAME
    accelerator.device = lambda index=None: torch.device(NAME)
    type(accelerator).FloatTensor = staticmethod(lambda values: torch.tensor(values, dtype=torch.float32, device=NAME))
    type(accelerator).ByteTensor = staticmethod(lambda values: torch.tensor(values, dtype=torch.uint8, device=NAME))


def run_rank(rank, folder, ranks):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    recorder = Recorder(folder / f"rank-{rank}.jsonl", os.open(os.devnull, os.O_WRONLY))
    context = Context(rank, rank, ranks, Placement(NAME), 1, folder, recorder)
    with StandInDevice() as device:
        training.run(context, json.loads((folder / "spec.json").read_text()))
        recorder.write("facts", read_by_the_worker=sum("/runner/worker/" in file for file in device.readers))


if __name__ == "__main__":
    give_deepspeed_the_device()
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    torch.multiprocessing.start_processes(run_rank, (folder, ranks), ranks, start_method="fork")
