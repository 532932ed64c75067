"""Loop patterns, options, other frameworks and reach, on real stacks."""

import json

import pytest

from runner.plan import request
from tests.support.real_runs import blocking, qualify, verb

pytestmark = pytest.mark.training
SWEEP = """
steps: 4
global_batch: 8
optional:
  healthy:
    - {loop: [module_forward, rebuilt_engine, edited_state], grad_accum: 2}
    - {loop: own_sampler, driver: accelerate, parallel: fsdp2}
    - {driver: dpo, rows: padded}
    - {parallel: pipeline, zero_stage: 1, grad_accum: 2}
    - {ds.zero_optimization.sub_group_size: 1000}
    - {driver: sft, model: tiny-moe, zero_stage: 2}
    - {driver: trainer, zero_stage: 2, ds.scheduler: {type: WarmupLR, params.warmup_num_steps: 2}}
  refused:
    - {ds.prescale_gradients: true}
    - {ds.no_such_key: true}
"""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """One run for all that follows, since each run pays for its imports."""
    folder = tmp_path_factory.mktemp("wide")
    (folder / "sweep").mkdir()
    (folder / "sweep" / "wide.yaml").write_text(SWEEP)
    return qualify(folder / "run", f"--config-dir={folder}", "+sweep=wide", "confirm=false")


def test_healthy_loops_frameworks_and_keys_match_plain_pytorch(wide):
    assert [cell["outcome"] for cell in wide.cells] == ["pass"] * 9 + ["skipped"] * 2, wide.stdout
    assert wide.status == 0


def test_a_combination_that_deepspeed_refuses_and_a_key_that_it_lacks_are_skips_that_say_so(wide):
    refused, unknown = (cell["reason"] for cell in wide.cells[-2:])
    assert "pre-scale gradients is not yet supported" in refused
    assert unknown == "This DeepSpeed has no key no_such_key."


def test_the_verdict_says_how_much_of_each_library_was_run(wide):
    (reach,) = json.loads((wide.out / "verdict.json").read_text())["reach"]
    packages = {package["package"]: package for package in reach["packages"]}
    for name in ("deepspeed", "accelerate", "transformers", "trl"):
        assert 20 < packages[name]["functions_run"] < packages[name]["functions"], name
    assert "How much of the training code was run" in (wide.out / "report.md").read_text()


def test_a_misspelt_key_is_refused_with_the_stacks_own_name_for_it():
    status, printed = verb("plan", "matrix.ds.zero_optimization.round_robin_gradient=true")
    assert status == 2
    assert "Did you mean matrix.ds.zero_optimization.round_robin_gradients?" in printed


@pytest.mark.slow
def test_every_optional_cell_of_the_release_sweep_passes_or_shows_a_known_issue(tmp_path):
    optional = [cell.id for cell in request.read(["+sweep=release"]).plan.cells if cell.optional]
    finished = qualify(tmp_path / "run", "+sweep=release", f"cells={','.join(optional)}", "confirm=false")
    assert not [cell["id"] for cell in finished.cells if cell["outcome"] == "incomplete"]
    unexplained = [
        finding["summary"] for cell in finished.cells for finding in blocking(cell) if not finding["explanations"]
    ]
    assert unexplained == []
