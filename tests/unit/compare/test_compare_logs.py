"""`compare` on two logs, from the command line to the reports."""

import base64
import json
import math
import re

import numpy as np
import pytest

import runner
from tests.support.logs import (
    as_console,
    as_json_lines,
    as_lines,
    as_state,
    as_table,
    curves,
    rows,
    times,
    training,
    written,
)


def changed(given, name, factor, steps):
    return given | {name: {step: value * (factor if step in steps else 1) for step, value in given[name].items()}}


def every_fifth(given):
    means = {
        step: sum(given["loss"][at] for at in range(step - 4, step + 1)) / 5 for step in given["loss"] if step % 5 == 0
    }
    return given | {"loss": means}


@pytest.mark.parametrize(
    ("second", "form", "status"),
    [
        (curves(0), as_table, 0),
        (curves(0), as_console, 0),
        (every_fifth(curves(0)), as_state, 0),
        (changed(curves(0), "loss", 1.001, range(99)), as_state, 0),
        (changed(curves(0), "grad_norm", 3, [20]), as_state, 0),  # honest runs spike at different steps
        (changed(curves(0), "grad_norm", 3, [1]), as_state, 1),
        (changed(curves(0), "grad_norm", 0.25, range(15, 99)), as_lines, 1),
        (changed(curves(0), "loss", 15 / 16, range(99)), as_console, 1),
        (changed(curves(0), "loss", math.nan, [30]), as_state, 1),
        ({name: dict(list(curve.items())[:20]) for name, curve in curves(0).items()}, as_state, 3),
        (
            curves(0) | {"loss": curves(0)["loss"] | {31: math.nan}, "grad_norm": curves(0)["grad_norm"] | {31: 1}},
            as_state,
            1,
        ),
        ({"loss": curves(0)["loss"]}, as_state, 3),
    ],
)
def test_compare_judges_two_logs_and_writes_the_same_reports(cli, tmp_path, second, form, status):
    logs = written(tmp_path / "a", as_state, rows(curves(0))), written(tmp_path / "b", form, rows(second))
    got, printed, said = cli("compare", *logs, "out=judged")
    assert got == status, printed + said
    assert "Noise is taken from the curves" in printed, printed + said
    assert all((tmp_path / "judged" / name).exists() for name in ("report.html", "junit.xml", "metrics.parquet"))


def test_repeats_widen_the_bands_and_the_folder_is_judged_again(cli, tmp_path):
    shifts = {"a": 1, "b": 1.03, "c": 0.99}
    a, b, c = (
        written(tmp_path / name, as_state, rows(changed(curves(0), "loss", by, range(99))))
        for name, by in shifts.items()
    )
    assert [cli("compare", a, b, "out=one")[0], cli("compare", a, b, f"repeats={c}")[0]] == [1, 0]
    assert [cli("report", "one")[0], cli("report", "one", "bands.loss=0.1")[0]] == [1, 0]


def test_a_second_log_that_goes_on_beyond_the_first_is_undecided(cli, tmp_path):
    short = {name: dict(list(curve.items())[:5]) for name, curve in curves(0).items() if name != "eval_loss"}
    logs = written(tmp_path / "a", as_state, rows(short)), written(tmp_path / "b", as_state, rows(curves(0)))
    assert cli("compare", *logs)[0] == 3


def test_the_scope_of_two_logs_names_only_the_curves_that_both_hold(cli, tmp_path):
    for name, norm_name in (("a", "grad_norm"), ("b", "grad_norm"), ("c", "unknown_name")):
        lines = [json.dumps({"step": step, "loss": 3 - step / 10, norm_name: 1.5}) for step in range(1, 9)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    assert "two logs, on their loss and gradient norm." in cli("compare", "a.jsonl", "b.jsonl", "out=both")[1]
    assert "two logs, on their loss." in cli("compare", "a.jsonl", "c.jsonl", "out=one")[1]


def compared(cli, tmp_path, baseline, candidate, *settings):
    for name, run in (("a", baseline), ("b", candidate)):
        (tmp_path / f"{name}.jsonl").write_text(as_json_lines(run))
    status, printed, said = cli("compare", "a.jsonl", "b.jsonl", "out=run", *settings)
    return status, " ".join((printed + said).split())


def test_a_pass_says_what_it_would_have_seen_its_thresholds_and_what_it_did_not_judge(cli, tmp_path):
    extra = {"step_time": np.ones(500), "accuracy": np.ones(500)}
    status, printed = compared(cli, tmp_path, training(500) | extra, training(500) | extra)
    assert status == 0
    for text in (printed, (tmp_path / "run/report.md").read_text(), (tmp_path / "run/report.html").read_text()):
        assert "A lasting change of under 0.1% in the loss or 0.2% in the gradient norm could have been missed" in text
        assert "beyond 20% more time (bands.step_time)" in text
        assert "Logged, and not judged: accuracy." in text
        assert "No memory, since no logged series" in text
    series = runner.load(tmp_path / "run").series
    assert series["measure"].tolist() == ["loss", "grad_norm", "logged_step_time"]


def test_the_chart_has_the_band_and_marks_where_the_runs_part(cli, tmp_path):
    candidate = times(training(3000), "loss", lambda step: np.where(step >= 1234, 1.02, 1))
    assert compared(cli, tmp_path, training(3000), candidate)[0] == 1
    page = (tmp_path / "run/report.html").read_text()
    source, description = re.search(r'<img src="[^,]*,([^"]*)" alt="(Loss[^"]*)"', page).groups()
    assert "The runs part at step 1234." in description
    labels = re.findall(r">([^<>]+)</text>", base64.b64decode(source).decode())
    assert {"band", "difference, %", "part at step 1234"} <= set(labels)


def test_a_series_of_any_name_can_be_picked(cli, tmp_path):
    run = {"tick": np.arange(5, 505, 5), "objective": training(100)["loss"]}
    status, printed = compared(cli, tmp_path, run, run)
    assert status == 2
    assert "Its series are: tick, objective. Pick one with series.loss=NAME" in printed
    assert compared(cli, tmp_path, run, run, "series.loss=objective", "series.step=tick")[0] == 0
    assert runner.load(tmp_path / "run").metrics["step"].max() == 500


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("series.loss=los", "series.loss=los is not logged. The series are: loss, grad_norm, step"),
        ("candidate.series.lr=rate", "series.lr=rate is not logged"),
        ("series.speed=loss", "series.speed is not read. Use one of step"),
        ("series=loss", "write series.loss=NAME"),
        ("baseline.deepspeed=0.18.2", "does not take baseline.deepspeed="),
    ],
)
def test_a_wrong_pick_is_refused(cli, tmp_path, setting, cause):
    status, printed = compared(cli, tmp_path, training(20), training(20), setting)
    assert status == 2
    assert cause in printed


def test_two_runs_of_one_export_are_compared_by_picking_a_column_for_each(cli, tmp_path):
    lines = [f"{step},{loss},{1.05 * loss}" for step, loss in curves(0)["loss"].items()]
    (tmp_path / "export.csv").write_text("\n".join(["Step,old - train/loss,new - train/loss", *lines]))
    picks = ("baseline.series.loss=old - train/loss", "candidate.series.loss=new - train/loss")
    status, printed, _ = cli("compare", "export.csv", "export.csv", *picks)
    assert status == 1
    assert "Loss is 1.05x the baseline from step 1" in printed


def test_the_names_of_series_stay_text(cli, tmp_path):
    run = training(20) | {"<script>alert(1)</script> [bold]x": np.ones(20), "eval_<b>$x$_loss": np.ones(20)}
    status, printed = compared(cli, tmp_path, run, run)
    assert status == 0
    assert "<script>alert(1)</script> [bold]x" in printed
    for report in ("report.html", "report.md"):
        assert not re.search(r"(?<!\\)<(script>alert|b>\$)", (tmp_path / "run" / report).read_text())
