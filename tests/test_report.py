import json
from dataclasses import replace

import pandas as pd
from markdown_it import MarkdownIt

from runner.judge.judge import Criteria
from runner.report import files
from runner.store.folder import RunFolder
from tests.made_up import Run, ended, healthy, scaled


def written(run, tmp_path, **criteria):
    files.write(RunFolder(tmp_path), run.manifest, run.evidence, Criteria(**criteria), run.verdict(**criteria))
    return (tmp_path / "report.md").read_text()


def test_the_verdict_is_strict_json_in_the_form_of_the_contract(tmp_path):
    written(Run().set("candidate", scaled(healthy(), float("nan"), "loss")), tmp_path)

    def refuse(constant):
        raise ValueError(constant)

    verdict = json.loads((tmp_path / "verdict.json").read_text(), parse_constant=refuse)
    (cell,) = verdict["cells"]
    assert (verdict["format"], verdict["qualified"], cell["outcome"]) == (1, False, "regression")
    assert (cell["id"], cell["candidate"], cell["axes"]["zero_stage"]) == ("tiny-llama-z3-n1-fp32-ga4", "candidate", 3)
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
    assert not any(tag in html for tag in ("<img", "<script", "<a ", "<em>"))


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
