"""Each form of the verdict says what it rests on, and what it leaves out."""

import html
import io
import shlex
from dataclasses import replace

import pytest
from junitparser import JUnitXml

from runner.cli.console import console_on
from runner.judge import known_issues
from runner.judge.judge import Criteria
from runner.plan import conditions, request
from runner.report import files, scope, terminal
from runner.store.folder import RunFolder
from tests.support.fake_evidence import Run, healthy, scaled


def every_form(run, folder):
    verdict = run.verdict(known_issues.shipped())
    printed = io.StringIO()
    files.write(RunFolder(folder), run.manifest, run.evidence, Criteria(), verdict)
    console_on(printed).print(terminal.render(run.manifest, verdict, run.evidence))
    page = html.unescape((folder / "report.html").read_text())
    return [printed.getvalue(), (folder / "report.md").read_text().replace("\\", ""), page]


def demo_run(*arguments):
    run = Run(*arguments).changing("deepspeed", "0.18.2", "0.18.3")
    run.manifest = run.manifest.model_copy(update={"sweep": "hpz", "arguments": [*arguments, "steps=12"]})
    return run


def test_the_sweep_the_device_the_probes_and_what_was_not_covered_are_stated(tmp_path):
    run = demo_run("+sweep=hpz", "device=cpu")
    run.set("candidate", replace(healthy(), facts={"hardware": "Some Xeon", "device": "cpu"}), task="survey")
    for text in every_form(run, tmp_path):
        assert "Scope: the hpz sweep, on the CPU (Some Xeon), with full probes." in text
        assert "Not run on GPUs" in text
        assert "Speed was not judged" in text


def test_a_probe_that_failed_is_part_of_the_scope():
    run = Run().set("candidate", replace(healthy(11), failed_probes={"tied": "KeyError"}))
    assert scope.sentence(run.manifest, run.evidence, []).endswith("with full probes, except for tied in 1 cell.")


def test_faults_that_both_stacks_have_are_counted_in_the_headline(tmp_path):
    run = Run().on_both(scaled(healthy(21), 0.25, "grad_norm"))
    printed, markdown, page = every_form(run, tmp_path)
    reservation = ", with faults that both stacks have in 1 of 1 cell"
    assert printed.strip().splitlines()[0] == f"QUALIFIED: deepspeed 1.0 -> 2.0{reservation}"
    assert markdown.splitlines()[0] == f"# Qualified{reservation}"
    assert f"<h1>Qualified<small>{reservation}</small></h1>" in page


def test_what_is_untested_is_named_with_what_to_do_and_junit_is_not_green(tmp_path):
    for text in every_form(Run("+sweep=hpz", "ranks_per_gpu=1", gpus=1), tmp_path):
        assert "Named, and not tested" in text
        assert "device=cpu would run it" in text
    assert JUnitXml.fromfile(str(tmp_path / "junit.xml")).errors == 2


def test_a_known_issue_that_the_candidate_enters_is_named_with_a_command_that_covers_it(tmp_path):
    run = demo_run("+sweep=hpz", "device=cpu")
    issues = scope.unchecked_issues(run.manifest, run.verdict(known_issues.shipped()), run.manifest.stacks[1])
    (command,) = (command for issue, command in issues if "divided by the accumulation count twice" in issue)
    for text in every_form(run, tmp_path):
        assert "Gradients are divided by the accumulation count twice" in text
        assert command in text
    assert shlex.split(command)[3:] == [
        "device=cpu",
        "only=[{zero_stage:0,grad_accum:2}]",
        "candidate.deepspeed=0.18.3",
    ]
    covering = demo_run(*shlex.split(command)[3:]).verdict(known_issues.shipped())
    assert not any("divided by" in issue.explanation.title for issue in covering.unchecked_issues)


@pytest.mark.parametrize("issue", known_issues.shipped(), ids=lambda issue: issue.title[:30])
def test_each_known_issue_has_a_cell_that_can_run(issue):
    condition = conditions.parse(issue.when, "when")
    axes = ",".join(f"{name}:{value}" for name, value in conditions.example(condition).items())
    (cell,) = request.read([f"only=[{{{axes}}}]"]).plan.cells
    assert conditions.holds(condition, cell.axes)
