"""Costs on real stacks. No test here depends on how long anything takes."""

import json
import uuid

import pandas as pd
import pytest

from tests.support.real_runs import blocking, qualify, with_faults

pytestmark = [pytest.mark.training, pytest.mark.slow]


def records(folder):
    return [json.loads(line) for line in (folder / "rank-0.jsonl").read_text().splitlines()]


def test_the_release_that_reduces_tensor_by_tensor_is_a_regression_by_its_collectives(tmp_path):
    pins = ("baseline.deepspeed=0.17.3", "candidate.deepspeed=0.17.2")
    (cell,) = qualify(tmp_path / "run", "matrix.model=tiny-deep", "steps=6", *pins).cells
    assert cell["outcome"] == "regression"
    assert [one["signal"] for one in blocking(cell)] == ["collectives"]
    assert cell["confirmed"]


def test_a_leak_on_one_rank_and_needless_traffic_are_caught(tmp_path):
    faults = ["one_tensor_leaks_each_step", "a_needless_large_all_reduce"]
    finished = with_faults(tmp_path, faults, "matrix.zero_stage=2", "steps=6", "confirm=false")
    (leak,), (traffic,) = (blocking(finished.cell(fault)) for fault in faults)
    assert leak["signal"] == "memory"
    assert leak["observed"] - leak["expected"] == pytest.approx(128 * 128 * 4, rel=0.1)
    assert traffic["signal"] == "collectives"
    assert traffic["observed"] - traffic["expected"] == 2**20


def test_timed_runs_record_every_figure_and_only_they_and_the_candidate_are_run_again(tmp_path):
    arguments = ["paired=[{driver:[engine,trainer,engine],scenario:[train,train,network],parallel:[zero,zero,ddp]}]"]
    arguments += ["matrix.zero_stage=2", "steps=6", "timing={enabled:true,steps:4,repeats:3,message_bytes:[4096]}"]
    arguments += ["site.peak_tflops=0.1", "bands.step_time=1000", "bands.bandwidth=1000"]
    first = qualify(tmp_path / "first", *arguments, "candidate.env.TRY=1")
    assert first.status in (0, 3), first.stderr
    for driver in ("engine", "trainer"):
        cell = first.cell(driver=driver, scenario="train")
        costs = cell["stacks"]["candidate"]["costs"]
        assert [name for name, value in costs.items() if value is None] == ["peak_device_bytes", "device_growth"]
        assert min(costs[f"{part}_time"] for part in ("forward", "backward", "optimizer", "start", "load")) > 0
        assert costs["timed_runs"] == 3
        assert cell["ratios"][0]["pairs"] == 3
        assert costs["transports"] == ["gloo"]
        # 90,432 weights that multiply, and two layers of width 64 over 32 positions.
        flops = (6 * 90_432 + 12 * 2 * 64 * 32) * costs["tokens_per_second"]
        assert costs["flop_utilisation"] == pytest.approx(flops / 2e11)
        kinds = {one["kind"] for one in records(first.out / f"attempts/candidate/timed.{cell['id']}.1/1")}
        assert kinds.isdisjoint({"tensors", "check", "checksums"})
    ddp = first.cell(scenario="network")["stacks"]["candidate"]["costs"]
    assert ddp["collective_bytes"] // 4096 == 106816 * 4 // 4096
    assert len(ddp["bus_bandwidth"]) == 5

    second = qualify(tmp_path / "second", *arguments, "timing.enabled=false", f"candidate.env.TRY={uuid.uuid4()}")
    assert second.status == 0
    assert "Reusing 8 results" in second.stderr
    assert "baseline tiny" not in second.stderr
    measures = pd.read_parquet(second.out / "metrics.parquet").groupby("stack", observed=True)["measure"].unique()
    assert ["step_time" in measures[stack] for stack in ("baseline", "candidate")] == [False, True]
