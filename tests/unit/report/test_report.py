import json
from dataclasses import replace

import pandas as pd
import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt

from runner.judge import known_issues
from runner.plan import request
from runner.report import history, markdown, rerun_commands
from runner.scheduler import run_setup
from tests.support.fake_costs import noisy, timed
from tests.support.fake_evidence import Run, ended, healthy, scaled
from tests.support.reports import HOSTILE, a_thousand_cells, written


def test_the_verdict_is_strict_json_in_the_form_of_the_contract(tmp_path):
    written(Run().set("candidate", scaled(healthy(), float("nan"), "loss")), tmp_path)

    def refuse(constant):
        raise ValueError(constant)

    verdict = json.loads((tmp_path / "verdict.json").read_text(), parse_constant=refuse)
    (cell,) = verdict["cells"]
    assert verdict["format"] == 1
    assert verdict["qualified"] is False
    assert cell["outcome"] == "regression"
    assert cell["id"] == "tiny-llama-z3-n1-fp32-ga4"
    assert cell["candidate"] == "candidate"
    assert cell["axes"]["zero_stage"] == 3
    assert {"stack": "candidate", "signal": "loss", "step": 1}.items() <= cell["findings"][0].items()
    losses = pd.read_parquet(tmp_path / "metrics.parquet").query("measure == 'loss' and task == @cell['id']")
    assert losses.groupby("stack", observed=True)["value"].count().to_dict() == {"baseline": 12, "candidate": 0}


def test_text_from_a_log_stays_text(tmp_path):
    message = "Error: <img src=x> | **bold** [link](http://example.org) `code` _it_"
    crashed = replace(ended("crash", message), traceback="```\n<script>\n```")
    html = MarkdownIt("commonmark").enable("table").render(written(Run().set("candidate", crashed), tmp_path))
    assert (
        "<td>Crashed before the first step ended, first on rank 0: Error: &lt;img src=x&gt; | **bold** [link]" in html
    )
    for tag in ("<img", "<script", "<a ", "<em>"):
        assert tag not in html


def test_the_report_lists_what_differs_and_the_bands_set_by_hand(tmp_path):
    report = written(Run(), tmp_path, bands={"loss": 0.01})
    assert "| deepspeed | 1.0 | 2.0 |" in report
    assert "The band on loss was set by hand, to 0.01 relative." in report


def test_the_report_says_which_pairs_only_a_skipped_cell_held(tmp_path):
    run = Run("cover={triples:[]}", "matrix.zero_stage=1,2", "matrix.grad_accum=1,4")
    for stack in ("baseline", "candidate"):
        run.set(stack, ended("unsupported"), task="tiny-llama-z2-n1-fp32-ga4")
    report = written(run, tmp_path)
    assert "The cells hold all 4 valid pairs of values." in report
    assert "did not run through: 1 pair (zero_stage=2 with grad_accum=4)." in report


def test_the_markdown_of_a_thousand_cells_fits_a_comment_and_keeps_its_answer():
    run = a_thousand_cells()
    text = markdown.render(run.manifest, run.verdict(), run.evidence)
    assert len(text) < 65_000
    assert text.startswith("# Not qualified")
    assert "## How it was run" in text
    assert "1,080 cells: 720 regression, 360 pass" in text
    assert "report.html has the rest" in text


def test_junit_is_read_by_a_standard_parser_with_a_logs_text_intact(tmp_path):
    run = Run("matrix.zero_stage=0,1,2,3")
    crashed, lost, skipped, _ = (cell.id for cell in run.plan.cells)
    run.set("candidate", replace(ended("crash", HOSTILE), traceback=HOSTILE), task=crashed).set("candidate", task=lost)
    for stack in ("baseline", "candidate"):
        run.set(stack, ended("unsupported", "no such op"), task=skipped)
    assert "@octocat" not in written(run, tmp_path).partition("```")[0]
    (suite,) = JUnitXml.fromfile(str(tmp_path / "junit.xml"))
    assert suite.tests == 4
    assert suite.failures == 1
    assert suite.errors == 1
    assert suite.skipped == 1
    assert [[type(result) for result in case.result] for case in suite] == [[Failure], [Error], [Skipped], []]
    assert "</pre><script>alert(1)</script><img src=x> ]]> &" in next(iter(suite)).result[0].message


def test_junit_is_not_green_when_every_cell_was_skipped(tmp_path):
    written(Run().set("baseline", ended("unsupported")).set("candidate", ended("unsupported")), tmp_path)
    assert JUnitXml.fromfile(str(tmp_path / "junit.xml")).errors == 1


def test_the_command_for_one_cell_names_one_candidate_at_the_version_that_latest_was_and_no_secret():
    typed = ["+sweep=hpz", "candidate.deepspeed=0.1,latest", "baseline.env.HF_TOKEN=hf_planted", "out=mine"]
    requested = request.read([*typed, "baseline.env.TEXT=a $(b)", "site.env={API_KEY:hf_planted}"])
    stacks = Run(stacks=("baseline", "candidate-1", "candidate-2")).manifest.stacks
    manifest = run_setup.describe(requested, {}, stacks, {})
    assert rerun_commands.for_cell(manifest, manifest.stacks[2], "a-cell") == (
        "python -m runner +sweep=hpz 'site.env={API_KEY:YOUR_SECRET}' baseline.env.HF_TOKEN=YOUR_SECRET "
        "'baseline.env.TEXT=a $(b)' "
        "candidate.deepspeed=3.0 cells=a-cell"
    )
    assert "hf_planted" not in manifest.model_dump_json()


@pytest.mark.parametrize("order", [1, -1])
def test_history_goes_by_version_and_marks_where_a_fault_came_and_went(order):
    def pair(old, new, wrong):
        run = Run()
        stacks = [
            stack.model_copy(update={"versions": {"deepspeed": pin}})
            for stack, pin in zip(run.manifest.stacks, (old, new), strict=True)
        ]
        run.manifest = run.manifest.model_copy(update={"stacks": stacks, "started": str(order * len(new))})
        for stack, version in (("baseline", old), ("candidate", new)):
            if version in wrong:
                run.set(stack, scaled(healthy(), 1.5, "loss"))
        return new, run.manifest, run.verdict(known_issues.shipped())

    runs = [pair(*versions, ("0.9", "0.10")) for versions in (("0.8", "0.9"), ("0.9", "0.10"), ("0.10", "0.11"))]
    (entries,) = history.by_cell(runs[::order]).values()
    assert [(entry.version.removeprefix("deepspeed "), entry.outcome, entry.changes) for entry in entries] == [
        ("0.8", "baseline", ()),
        ("0.9", "regression", ("goes wrong in loss",)),
        ("0.10", "preexisting", ()),
        ("0.11", "fixed", ("is right again",)),
    ]
    assert entries[1].loss_gap == pytest.approx(0.5, rel=1e-4)


def test_history_marks_a_change_of_speed_only_between_versions_that_were_timed_beside_one_baseline():
    def timed_run(version, factor, baseline="1.0"):
        run = timed(noisy(factor, 0.002, 6))
        named = zip(run.manifest.stacks, (baseline, version), strict=True)
        stacks = [stack.model_copy(update={"versions": {"deepspeed": pin}}) for stack, pin in named]
        return version, run.manifest.model_copy(update={"stacks": stacks}), run.verdict()

    runs = [timed_run("2.0", 1), timed_run("3.0", 1.2), timed_run("4.0", 1.2), timed_run("5.0", 1, baseline="2.0")]
    (entries,) = history.by_cell(runs).values()
    assert [entry.changes for entry in entries] == [(), (), ("step time is 1.20x",), (), ()]
