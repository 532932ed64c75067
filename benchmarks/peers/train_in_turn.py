"""train.py on one rank, interleaved with a timed run.

Each of its turns has one more step than the timed run's. That first step warms the caches, and is not to be counted.
"""

import json
import os
import sys
import time
from pathlib import Path

import train
from runner_worker.protocol.interleaving import LOADED_FILE, Interleaving
from runner_worker.protocol.layout import RESULT_FILE
from runner_worker.protocol.placement import Placement
from runner_worker.protocol.records import Recorder
from runner_worker.worker.context import Context
from runner_worker.worker.recording.interleaver import Interleaver

cell, interleaving = json.loads(sys.argv[1]), Interleaving(**json.loads(sys.argv[2]))
folder = Path(interleaving.folders[interleaving.place])
recorder = Recorder(folder / "records.jsonl", os.open(os.devnull, os.O_WRONLY))
interleaver = Interleaver(Context(0, 0, 1, Placement("cpu"), 1, folder, recorder, interleaving=interleaving))


def before_step(step: int) -> None:
    if step == 0:
        while not any(Path(interleaving.folders[0], name).exists() for name in (LOADED_FILE, RESULT_FILE)):
            time.sleep(0.1)
        interleaver.join()
    elif step % (interleaving.steps_a_turn + 1) == 0:
        interleaver.pass_turn()


os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
train.torch.distributed.init_process_group("gloo", f"file://{folder.absolute()}/store", rank=0, world_size=1)
train.main(cell | {"steps": 2 * cell["steps"]}, before_step)
