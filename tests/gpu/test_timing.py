"""Timed runs on one rank, which needs no GPU to be shared."""

import pytest

from tests.support.gpu_runs import on_gpus

pytestmark = pytest.mark.gpu


def test_the_throughput_sweep_times_a_large_model(tmp_path):
    done = on_gpus(tmp_path / "run", "+sweep=throughput", "procs_per_node=1", "cells=llama-200m-z2-*")
    (cell,) = done.cells
    assert cell["outcome"] == "pass", done.stdout
    costs = cell["stacks"]["baseline"]["costs"]
    assert costs["timed_runs"] == 3
    assert costs["peak_device_bytes"] > 2**30
    assert costs["libraries"].keys() & {"NCCL", "RCCL"}
