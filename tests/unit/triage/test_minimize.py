"""Shrinking through the real planner, where a rule stands in for training; and the scripts that are has_script."""

import ast
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from runner.dsconfig import keys
from runner.plan import request
from runner.scheduler import workloads
from runner.triage import target
from runner.triage.reductions import CellSetup
from runner.triage.reproducer import checks, folder
from runner.triage.shrinking import Shrinker
from runner.triage.trials import Trial, Trials
from tests.support.fake_evidence import Run, healthy, scaled
from tests.support.model_configs import FACTS
from tests.support.real_runs import ROOT

CLUTTERED = f"ds_config={ROOT / 'tests/own_job/cluttered.json'}"


def fake_run(arguments, wrong):
    run = Run(*arguments)
    for cell in filter(wrong, run.plan.cells):
        run.set("candidate", scaled(healthy(), 2, "loss", "grad_norm", "update"), task=cell.id)
    return run


def shrunk(home, arguments, wrong):
    class FakeTrials(Trials):
        def run(self, commands):
            run = fake_run(commands[0][1], wrong)
            return [Trial(SimpleNamespace(manifest=lambda: run.manifest), run.verdict())]

    first = fake_run(arguments, wrong)
    trials = FakeTrials(request.read([*arguments, "candidate.deepspeed=2.0"]), home / "a, b", arguments)
    return Shrinker(target.choose(first.manifest, first.verdict()), trials, 1).run().target.cell


def test_every_setting_that_the_finding_does_not_need_is_removed(tmp_path):
    cell = shrunk(tmp_path, [CLUTTERED, "matrix.nodes=2", "matrix.model=tiny-tied"], lambda cell: cell.axes["hpz"] > 1)
    assert CellSetup.from_cell(cell).needed_axes() == {"zero_stage": 3, "hpz": 2, "procs_per_node": 2}
    assert cell.ranks == 2
    assert CellSetup.from_cell(cell).config["zero_optimization"] == {"stage": 3, "zero_hpz_partition_size": 2}


def test_a_key_that_is_needed_stays_and_of_two_sufficient_axes_only_one_stays(tmp_path):
    def wrong(cell):
        overlaps = keys.get(cell.ds_config, "zero_optimization.overlap_comm")
        return overlaps and (cell.axes["grad_accum"] > 1 or cell.axes["offload"] != "none")

    setup = CellSetup.from_cell(shrunk(tmp_path, [CLUTTERED], wrong))
    assert setup.needed_keys() == {("zero_optimization", "overlap_comm"): True}
    assert len({"grad_accum", "offload"} & setup.needed_axes().keys()) == 1


@pytest.mark.parametrize("driver", ["engine", "engine_autograd", "engine_manual", "trainer", "accelerate"])
@pytest.mark.parametrize("scenario", ["train", "eval_first", "resume", "export", "generate"])
def test_a_script_is_python_that_defines_all_it_uses_or_there_is_a_reason(driver, scenario):
    run = Run(f"matrix.driver={driver}", f"matrix.scenario={scenario}")
    plain = fake_run(["matrix.nodes=1"], lambda cell: True)
    finding = target.choose(plain.manifest, plain.verdict())
    finding = replace(
        finding,
        manifest=run.manifest,
        cell_verdict=finding.cell_verdict.model_copy(update={"id": run.plan.cells[0].id}),
    )
    has_script = scenario in ("train", "eval_first") or (scenario != "generate" and driver.startswith("engine"))
    has_script |= (driver, scenario) == ("trainer", "resume")
    assert (checks.why_no_script(finding) is None) == has_script
    if has_script:
        script = folder.render_script(
            finding, workloads.of(run.plan).cell("candidate", finding.cell, run.evidence).spec, FACTS, None
        )
        assert not [
            node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.ImportFrom) and "runner" in node.module
        ]
        linted = subprocess.run(
            [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"], input=script, text=True
        )
        assert linted.returncode == 0
