import re
import signal
from dataclasses import replace

import pytest

from runner.errors import UsageError
from runner.judge import known_issues
from runner.worker.runtime.root_cause import RankExit, result_of
from tests.support.fake_evidence import Run, ended, healthy, scaled

QUARTER = scaled(healthy(21), 0.25, "grad_norm", "measured_grad_norm", "gradients")
WAIVER = """
- title: Divided twice
  versions: {deepspeed: ">=2,<2.10"}
  when: {grad_accum: ">1"}
  symptom: {signal: grad_norm, factor: 1/grad_accum, also: [gradients]}
  fixed_in: deepspeed 2.10
"""
CRASH = "- {title: Breaks, versions: {deepspeed: '>=1'}, symptom: {signal: crash, message: broke at}}"


@pytest.fixture
def entries(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "waivers.yaml").write_bytes(text.encode(encoding))
        return known_issues.read(tmp_path / "waivers.yaml")

    return read


def test_a_known_issue_explains_and_only_a_waiver_stops_the_blocking(entries):
    run = Run().set("candidate", QUARTER)
    explained = run.cell(issues=entries(WAIVER))
    assert explained.outcome == "regression"
    assert explained.lead.explanations[0].fixed_in == "deepspeed 2.10"
    waived = run.verdict(waivers=entries(WAIVER))
    assert waived.cells[0].outcome == "known"
    assert waived.exit_status == 0
    assert waived.stale_waivers == []


@pytest.mark.parametrize(
    "candidate",
    [
        scaled(QUARTER, 0.0, "update", tensor="norm.weight"),
        scaled(QUARTER, 2, "grad_norm", "measured_grad_norm"),
        scaled(QUARTER, float("nan"), "gradients"),
        scaled(healthy(21), 0.25, "gradients"),
    ],
    ids=["another signal too", "another factor", "NaN in its wake", "its wake alone"],
)
def test_a_waiver_covers_only_its_own_symptom(entries, candidate):
    assert Run().set("candidate", candidate).cell(waivers=entries(WAIVER)).outcome == "regression"


@pytest.mark.parametrize(("old", "new"), [(">=2,", ">=2.1,"), ('">1"', "1")])
def test_a_waiver_covers_only_its_own_versions_and_cells(entries, old, new):
    assert Run().set("candidate", QUARTER).cell(waivers=entries(WAIVER.replace(old, new))).outcome == "regression"


def test_a_waiver_that_no_longer_matches_is_stale_and_one_for_other_cells_is_not(entries):
    assert "no longer shows" in Run().verdict(waivers=entries(WAIVER)).stale_waivers[0]
    assert (
        "versions do not include" in Run().verdict(waivers=entries(WAIVER.replace(">=2,", ">=2.1,"))).stale_waivers[0]
    )
    assert Run("matrix.grad_accum=1").verdict(waivers=entries(WAIVER)).stale_waivers == []


def test_a_crash_on_both_stacks_is_preexisting_only_when_alike_and_explained(entries):
    run = Run().set("baseline", ended("crash")).set("candidate", ended("crash", "RuntimeError: broke at 0x55aa"))
    assert [run.cell(issues).outcome for issues in ([], entries(CRASH))] == ["incomplete", "preexisting"]
    assert run.set("candidate", ended("crash", "KeyError: 0")).cell(entries(CRASH)).outcome == "fail"


@pytest.mark.parametrize(
    ("logged", "stack", "outcome"),
    [
        ("a warning\n\nbroke at first, and recovered\ndouble free", "in step", "regression"),
        ("a line", "broke at", "known"),
    ],
)
def test_what_a_rank_logged_before_it_aborted_excuses_nothing(entries, logged, stack, outcome):
    result = result_of("token", [RankExit(0, -signal.SIGABRT, stack=stack, log_tail=logged)])
    aborted = replace(ended("crash", result.summary), traceback=result.traceback)
    assert Run().set("candidate", aborted).cell(waivers=entries(CRASH)).outcome == outcome


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(entries, encoding):
    assert entries(WAIVER.replace("\n", "\r\n"), encoding) == entries(WAIVER)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WAIVER.replace("signal: grad_norm", "signal: gradnorm"), "Did you mean grad_norm?"),
        (WAIVER.replace("when:", "wen:"), "entry 1: wen is not a setting. Did you mean when?"),
        (WAIVER.replace("grad_accum: ", "accum: "), "is not an axis"),
        (WAIVER.replace('">=2,<2.10"', "newer"), "is not a version range"),
        (WAIVER + "  when: {}", "when is given twice"),
        ("- {title: All, symptom: {signal: crash}}", "would cover every crash"),
        ("- {title: All}", "symptom is missing"),
        ("title: One", "must be a list"),
    ],
)
def test_a_mistake_in_a_waiver_is_named(entries, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        entries(text)


def test_the_shipped_issues_are_valid_and_bound_to_versions():
    issues = known_issues.shipped()
    assert issues
    assert all(issue.versions for issue in issues)
