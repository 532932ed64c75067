"""Timed runs that take their steps in turn, on real stacks. No test here depends on how long anything takes."""

import itertools
import json

import pytest

from tests.support.real_runs import qualify, with_faults

pytestmark = pytest.mark.training

# Notes when each forward pass in training begins and ends, by a clock that all processes share.
WITNESS = """
import json, os, time
import torch

def note(module, *_):
    if type(module).__name__ == "LlamaForCausalLM" and not torch.are_deterministic_algorithms_enabled():
        with open(os.environ["WITNESS"], "a") as file:
            file.write(json.dumps([time.monotonic(), os.environ["SIDE"]]) + "\\n")

torch.nn.modules.module.register_module_forward_pre_hook(note)
"""
SHORT = ("matrix.zero_stage=2", "steps=4", "timing={enabled:true,steps:10,warm_up:5,repeats:3}", "confirm=false")


def test_the_ranks_of_both_stacks_take_turns_and_each_stack_is_profiled(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITNESS)
    variables = (f"site.env.PYTHONPATH='{tmp_path}'", f"site.env.WITNESS='{tmp_path / 'steps'}'")
    sides = ("baseline.env.SIDE=baseline", "candidate.env.SIDE=candidate")
    finished = qualify(tmp_path / "run", *SHORT, *variables, *sides, "bands.step_time=1e9")
    cell = finished.cell()
    assert (cell["outcome"], cell["ratios"][0]["interleaved"]) == ("pass", True), finished.stdout

    passes = sorted(map(json.loads, (tmp_path / "steps").read_text().splitlines()))
    turns = [len(list(turn)) for _, turn in itertools.groupby(passes, lambda noted: noted[1])]
    assert sum(turns) == 4 * 2 * 18 * 2  # pairs with the profiled one, stacks, steps and ranks
    assert all(length % 2 == 0 and length <= 2 * (5 + 3) for length in turns)  # the order flips between pairs
    baseline, candidate = (side["costs"] for side in cell["stacks"].values())
    assert baseline["operator_calls"] == candidate["operator_calls"] > 1000
    assert baseline["python_calls"] == pytest.approx(candidate["python_calls"], rel=0.01)


@pytest.mark.slow
def test_a_stack_that_works_while_it_waits_is_timed_in_whole_runs(tmp_path):
    cell = with_faults(tmp_path, "a_thread_that_never_rests", *SHORT, "procs_per_node=1").cell()
    assert (cell["ratios"][0]["pairs"], cell["ratios"][0]["interleaved"]) == (3, False)
    assert "threads of the candidate stack go on working" in " ".join(cell["notes"])


@pytest.mark.slow
def test_the_release_that_counts_every_parameter_in_each_hook_makes_far_more_calls(tmp_path):
    pins = ("baseline.deepspeed=0.18.4", "candidate.deepspeed=0.18.6")
    cell = qualify(tmp_path / "run", "+sweep=release", "cells=tiny-deep-z3-n1-fp32", "timing.repeats=3", *pins).cell()
    baseline, candidate = (side["costs"] for side in cell["stacks"].values())
    assert candidate["python_calls"] > 1.2 * baseline["python_calls"]
    assert candidate["operator_calls"] > 1.2 * baseline["operator_calls"]
