"""What the user named, and no cell tested, does not qualify."""

from dataclasses import replace

import pytest

from runner.errors import UsageError
from runner.judge import known_issues
from runner.plan import request
from runner.scheduler import pending
from runner.store.attempt import Trace
from tests.support.fake_evidence import Run, ended, healthy

NOT_BUILT = ended("unsupported", "an op that it needs is not built")
CRASH = ended("crash")
WIDE = "matrix: {zero_stage: [1, 2, 3], precision: [fp32, bf16]}\ncover: {}"


def untested(verdict):
    return [gap.name for gap in verdict.untested]


def waivers(tmp_path, text):
    (tmp_path / "waivers.yaml").write_text(text)
    return known_issues.read(tmp_path / "waivers.yaml")


def with_facts(attempt, **facts):
    return replace(attempt, facts=attempt.facts | facts)


@pytest.fixture
def wide(config_dir, monkeypatch):
    """A run of a covering sweep."""
    read = request.read
    monkeypatch.setattr(request, "read", lambda given, gpus: read(given, [config_dir(sweep__wide=WIDE)], gpus))
    return lambda *more: Run("+sweep=wide", *more)


@pytest.mark.parametrize(
    "arguments",
    [
        ["only=[{zero_stage:2},{zero_stage:2,offload:optimizer,optimizer:deepspeed}]"],
        ["matrix.zero_stage=1,2", "matrix.optimizer=adamw,deepspeed"],
        ["+sweep=zero", "cells=tiny-llama-z0-n1-fp32,tiny-llama-z1-n1-bf16"],
    ],
)
def test_a_named_cell_that_is_skipped_leaves_the_run_undecided(arguments):
    run = Run(*arguments)
    assert run.verdict().exit_status == 0
    skipped = run.plan.cells[-1].id
    verdict = run.on_both(NOT_BUILT, task=skipped).verdict()
    assert verdict.exit_status == 3
    assert untested(verdict) == [skipped]
    assert "not built" in verdict.untested[0].reason


@pytest.mark.parametrize(
    ("arguments", "gpus", "names"),
    [
        (["+sweep=hpz", "procs_per_node=1", "matrix.nodes=1"], 0, ["hpz=2"]),
        (["+sweep=hpz"], 1, []),
        (["+sweep=hpz", "ranks_per_gpu=1"], 1, ["hpz=2", "nodes=2"]),
        (["+sweep=hpz"], 2, []),
        (["+sweep=hpz", "ranks_per_gpu=1", "cells=*-n1-*"], 1, ["hpz=2"]),
        (["+sweep=hpz", "cells=tiny-llama-z3-n1-fp32"], 1, []),
        (["matrix.hpz=node", "procs_per_node=1"], 0, ["hpz=node"]),
        (["matrix.hpz=1,3"], 0, ["hpz=3"]),
        (["matrix.hpz=1,2", "matrix.zero_stage=2,3"], 0, []),
        (["only=[{zero_stage:2},{zero_stage:2,hpz:2}]"], 0, ["tiny-llama-z2-hpz2-n1-fp32"]),
        (["only=[{zero_stage:2}]", "matrix.precision=bf16"], 0, ["precision=bf16"]),
        (["+sweep=offload", "matrix.zero_stage=2"], 0, []),
        (["+sweep=offload", "matrix.zero_stage=2", "matrix.offload=optimizer,param"], 0, ["offload=param"]),
    ],
)
def test_a_named_value_needs_a_cell_that_can_run(arguments, gpus, names):
    verdict = Run(*arguments, gpus=gpus).verdict()
    assert untested(verdict) == names
    assert verdict.exit_status == (3 if names else 0)


def test_plan_says_what_will_not_be_tested(cli):
    _, _, said = cli("plan", "+sweep=hpz", "procs_per_node=1", "matrix.nodes=1", "candidate.peft=0.4.0")
    assert "no cell will test hpz=2" in said
    assert "no cell will test peft" in said


def test_a_wide_sweep_may_leave_out_what_cannot_run_unless_it_was_typed(wide):
    for more, status in (((), 0), (("matrix.precision=fp32,bf16",), 3)):
        run = wide(*more)
        for cell in run.plan.cells:
            if cell.axes["precision"] == "bf16":
                run.on_both(ended("unsupported", "no bf16 here"), task=cell.id)
        assert run.verdict().exit_status == status


def test_a_waiver_accepts_only_what_it_names(tmp_path):
    run = Run("+sweep=hpz", "ranks_per_gpu=1", gpus=1)
    waiver = "- {title: One GPU, symptom: {signal: untested, names: %s}}"
    assert run.verdict(waivers=waivers(tmp_path, waiver % "hpz=2")).exit_status == 3
    verdict = run.verdict(waivers=waivers(tmp_path, waiver % "[hpz=2, 'nodes=*']"))
    assert verdict.exit_status == 0
    assert verdict.stale_waivers == []


@pytest.mark.parametrize(
    "entry",
    [
        "symptom: {signal: untested}",
        "symptom: {signal: loss, names: peft}",
        "symptom: {signal: untested, names: peft, step: 1}",
        "symptom: {signal: untested, names: peft}, when: {hpz: 2}",
    ],
)
def test_a_waiver_of_what_is_untested_must_name_it_and_nothing_else(tmp_path, entry):
    with pytest.raises(UsageError, match="names"):
        waivers(tmp_path, f"- {{title: Wide, {entry}}}")


@pytest.mark.parametrize(
    ("package", "idle", "running"),
    [
        ("peft", "matrix.adapter=none", "matrix.adapter=lora"),
        ("accelerate", "matrix.driver=engine", "matrix.driver=trainer"),
        ("deepspeed", "matrix.parallel=ddp", "matrix.parallel=zero"),
    ],
)
def test_a_library_that_changes_must_run_in_some_cell(package, idle, running):
    verdict = Run(idle).changing(package, "1", "2").verdict()
    assert verdict.exit_status == 3
    assert untested(verdict) == [package]
    assert Run(running).changing(package, "1", "2").verdict().exit_status == 0


@pytest.mark.parametrize(("imported", "status"), [(["torch"], 3), (["torch", "liger_kernel"], 0)])
def test_any_other_package_that_changes_must_be_imported(imported, status):
    run = Run().changing("liger-kernel", "1", "2").set("candidate", with_facts(healthy(11), imported=imported))
    run.set("candidate", with_facts(healthy(), modules={"liger-kernel": ["liger_kernel"]}), task="survey")
    assert run.verdict().exit_status == status


def test_a_change_that_nobody_named_is_listed_and_decides_only_if_it_is_the_only_one():
    run = Run().changing("peft", "1", "2", named=False)
    assert run.verdict().exit_status == 0
    assert run.verdict().unused_changes == {"candidate": ["peft"]}
    assert run.changing("deepspeed", "1", "1", named=False).verdict().exit_status == 3


@pytest.mark.parametrize(
    ("arguments", "added"),
    [
        (["candidate.deepspeed=1"], []),
        (["candidate.peft=1"], ["-lora"]),
        (["candidate.accelerate=1"], ["-trainer", "-accelerate"]),
        (["candidate.transformers=1"], ["-trainer"]),
        (["candidate.accelerate=1", "matrix.driver=engine"], []),
        (["candidate.accelerate=1", "baseline.accelerate=1", "candidate.deepspeed=1"], []),
        (["candidate.image=example.org/new:1"], ["-trainer", "-accelerate"]),
    ],
)
def test_with_no_sweep_cells_are_added_for_each_package_that_changes(arguments, added):
    cells = request.read(["matrix.zero_stage=2", *arguments]).plan.cells
    assert [cell.id.removeprefix("tiny-llama-z2-n1-fp32") for cell in cells] == ["", *added]


def test_a_candidate_alone_gets_the_smoke_sweep_with_cells_for_its_packages(tmp_path):
    (tmp_path / "new.txt").write_text("PEFT>=0.17\n")
    for candidate in ("candidate.peft=0.4.0", f"candidate.requirements={tmp_path / 'new.txt'}"):
        asked = request.read([candidate])
        assert {cell.axes["zero_stage"] for cell in asked.plan.cells if cell.axes["adapter"] == "lora"} == {0, 1, 2, 3}
        assert "peft" in asked.default_pins


@pytest.mark.parametrize("matrix", [[], ["matrix.zero_stage=3", "matrix.hpz=2"]])
def test_a_cell_that_was_added_can_be_run_alone_as_bisect_does(matrix):
    name = "tiny-llama-z3-hpz2-n1-fp32-lora"
    assert [cell.id for cell in request.read([*matrix, f"cells={name}"]).plan.cells] == [name]


@pytest.mark.parametrize(
    ("without_gradient", "names"),
    [
        ("model.vision_tower.encoder.layers.0.weight", ["model.vision_tower"]),
        ("model.language_model.layers.0.experts.3.weight", []),
        ("model.pooler.weight", []),
    ],
)
def test_a_whole_part_of_a_model_without_gradients_is_untested(without_gradient, names):
    def renamed(attempt):
        values = attempt.traces["gradients"].values.copy()
        values[:, 2] = 0
        tensors = ("lm_head.weight", "model.language_model.layers.0.weight", without_gradient)
        return replace(attempt, traces=attempt.traces | {"gradients": Trace((1,), tensors, values)})

    run = Run()
    run.attempts = {key: [renamed(one) for one in own] for key, own in run.attempts.items()}
    assert run.cell().outcome == "pass"
    assert untested(run.verdict()) == names


def test_clipping_that_was_asked_for_must_engage():
    assert untested(Run("matrix.clipping=active", "recipe.max_grad_norm=1").verdict()) == []
    assert untested(Run("matrix.clipping=active", "recipe.max_grad_norm=100").verdict()) == ["clipping=active"]


def test_an_exception_on_both_stacks_is_run_again_and_is_then_a_fault_that_both_have(wide):
    run = wide().on_both(CRASH)
    first = run.verdict()
    assert first.exit_status == 3
    reruns = pending.reruns(run.manifest, run.evidence, first)
    assert [(one.stack, one.task) for one in reruns] == [
        (side, first.cells[0].id) for side in ("baseline", "candidate")
    ]
    second = run.on_both(CRASH, CRASH).verdict()
    assert second.cells[0].outcome == "preexisting"
    assert second.exit_status == 0
    assert pending.reruns(run.manifest, run.evidence, second) == []


@pytest.mark.parametrize(
    ("baseline", "candidate", "outcome"),
    [
        ([CRASH, CRASH], [ended("crash", "KeyError: 0")] * 2, "incomplete"),
        ([CRASH, CRASH], [CRASH, ended("crash", "KeyError: 0")], "incomplete"),
        ([CRASH, healthy(10)], [CRASH, CRASH], "incomplete"),
        ([CRASH, CRASH], [CRASH, healthy(11)], "flaky"),
        ([ended("hang")] * 2, [ended("hang")] * 2, "incomplete"),
        ([ended("crash", "the process was ended by signal 4")] * 2,) * 2 + ("incomplete",),
    ],
)
def test_only_the_same_exception_each_time_is_a_fault_that_both_have(wide, baseline, candidate, outcome):
    assert wide().set("baseline", *baseline).set("candidate", *candidate).cell().outcome == outcome


def test_an_exception_on_both_stacks_with_no_cell_that_passes_may_be_the_machines(wide):
    run = wide()
    for cell in run.plan.cells:
        run.on_both(CRASH, CRASH, task=cell.id)
    assert {cell.outcome for cell in run.verdict().cells} == {"incomplete"}


def test_a_named_cell_that_crashes_on_both_stacks_needs_a_waiver_though_a_known_issue_explains_it(tmp_path):
    entry = waivers(tmp_path, "- {title: Breaks, symptom: {signal: crash, message: broke at}}")
    run = Run("matrix.zero_stage=1,2").on_both(CRASH, CRASH)
    for verdict in (run.verdict(), run.verdict(issues=entry)):
        assert verdict.exit_status == 3
        assert untested(verdict) == [run.plan.cells[0].id]
    assert run.verdict(waivers=entry).exit_status == 0


def test_timing_that_was_asked_for_must_have_been_judged_in_some_cell():
    run = Run("matrix.zero_stage=2", "timing.enabled=true").set("baseline", CRASH)
    assert run.cell().outcome == "fixed"
    assert untested(run.verdict()) == ["timing"]
