"""The memory that the probes take, at two model sizes ten times apart. Its arguments are overrides, such as pins.

Each model takes one step at ZeRO stage 3 in bf16, in one process, on a GPU if there is one.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import OFF_THE_NETWORK, print_table
from runner.formatting import size
from runner.launch.local import gpus
from runner.plan import request
from runner.stacks import prepare, specs

_ROOT = Path(__file__).parents[1]
_MODELS = ((512, 16_000), (1664, 48_000))  # hidden size and vocabulary


def main() -> None:
    asked = request.read(sys.argv[1:], needs_cells=False)
    (stack,) = prepare.from_pins(specs.read(asked.sides), asked.default_pins, False, print)
    device = "cuda" if gpus.visible() else "cpu"
    # With a fixed threshold, glibc gives each freed tensor back at once, so the resident size follows the tensors.
    variables = {"PYTHONPATH": str(_ROOT), "MALLOC_MMAP_THRESHOLD_": "65536", "DS_ACCELERATOR": device}
    rows = []
    for model in _MODELS:
        command = [stack.environment.python, "-m", "benchmarks.probe_memory_rank", device, *map(str, model)]
        environment = os.environ | stack.environment.variables | variables
        done = subprocess.run([*OFF_THE_NETWORK, *command], env=environment, stdout=subprocess.PIPE, check=True)
        figures = json.loads(done.stdout.splitlines()[-1])
        beyond = figures["peak"] - figures["reading"]
        sizes = (figures["largest"], figures["reading"], figures["peak"], beyond, figures["kept"])
        rows.append([f"{figures['parameters'] / 1e6:.0f}M", *map(size, sizes)])
    print(f"On {device}:\n")
    print_table(("Parameters", "Largest tensor in fp32", "Reading it", "The probes' peak", "Beyond", "Kept"), rows)


if __name__ == "__main__":
    main()
