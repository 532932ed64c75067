"""report.html in a real headless Chromium, with no network."""

import base64
import contextlib
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from runner.report.upgrade import render_page
from runner.store.upgrade import HeldBack, TriedSet, Upgrade
from tests.support.fake_costs import noisy, timed
from tests.support.fake_evidence import Run, ended, healthy, scaled
from tests.support.logs import as_json_lines, training
from tests.support.reports import HOSTILE, a_thousand_cells, written

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "Install Chromium, as `make test-browser` does."
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@contextlib.contextmanager
def opened(browser, folder, width=1280, **options):
    """Opens report.html, and fails if it logs anything, raises an error, or asks for another address."""
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
    address = (folder / "report.html").as_uri()
    problems = []

    def record_outside_request(request):
        if not request.url.startswith((address, "data:")):
            problems.append(request.url)

    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", record_outside_request)
    page.goto(address)
    yield page
    page.close()
    assert problems == []


def visible_cell_ids(page):
    return page.locator("#cells tbody tr:visible td:first-child").all_inner_texts()


@pytest.mark.smoke
def test_a_real_report_answers_on_its_first_screen_filters_and_links_to_each_cell(browser, bug_a_locally):
    with opened(browser, bug_a_locally.out) as page:
        for words in ("Not qualified", "deepspeed 0.18.3 -> 0.18.2", "Both cells with hpz>1 fail", "Not run on GPUs"):
            expect(page.get_by_text(words).first).to_be_in_viewport()
        assert sorted(page.locator(".tile").all_inner_texts()) == ["✓", "✓", "✕", "✕"]
        page.get_by_role("searchbox").fill("nodes=2")
        assert visible_cell_ids(page) == ["tiny-llama-z3-hpz2-n2-fp32", "tiny-llama-z3-n2-fp32"]
        page.get_by_role("checkbox", name="pass").uncheck()
        assert visible_cell_ids(page) == ["tiny-llama-z3-hpz2-n2-fp32"]
        assert page.locator(".tile:not(.faded)").count() == 1

        cell = page.locator('[id="candidate.tiny-llama-z3-hpz2-n2-fp32"]')
        expect(cell).to_be_hidden()
        page.locator(".tile:not(.faded)").click()
        expect(cell).to_be_in_viewport()
        for words in ("Loss is not finite at step 1", "The worst tensors", "cells=tiny-llama-z3-hpz2-n2-fp32"):
            expect(cell).to_contain_text(words)
        assert "zero_config.zero_hpz_partition_size = 2" in cell.text_content()
        loss = cell.get_by_alt_text("Loss by step")
        assert loss.evaluate("image => image.naturalWidth") > 300
        svg = base64.b64decode(loss.get_attribute("src").partition(",")[2]).decode()
        for word in ("candidate: NaN", "first bad step", "reference", "band", "1e-"):
            assert word in svg
        assert (
            page.evaluate("[...document.links].filter(link => !document.getElementById(link.hash.slice(1))).length")
            == 0
        )


@pytest.mark.smoke
def test_a_real_report_places_the_fault_in_its_header_and_draws_modules_against_steps(browser, bug_a_locally):
    with opened(browser, bug_a_locally.out) as page:
        expect(page.locator("header")).to_contain_text("Step 1, forward: the first wrong output is that of model.embed")
        chart = page.get_by_alt_text("Each module's distance from the baseline")
        assert chart.evaluate("image => image.naturalWidth") > 600
        svg = base64.b64decode(chart.get_attribute("src").partition(",")[2]).decode()
        for word in ("model.layers.1.mlp.up_proj", "reduction", "The ring marks"):
            assert word in svg


@pytest.mark.smoke
def test_an_upgrade_is_drawn_as_releases_against_outcomes_and_a_reason_stays_text(browser, tmp_path):
    good = TriedSet(moves={"deepspeed": "1.2"}, outcome="qualified", cells={"a": "pass"}, folder="trials/good")
    failed = {"moves": {"deepspeed": "1.3"}, "cells": {"a": "regression"}, "folder": "trials/bad one"}
    bad = HeldBack(package="deepspeed", version="1.3", outcome="not qualified", reason=HOSTILE, **failed)
    versions = {"baseline": {"deepspeed": "1.0"}, "pins": {"deepspeed": "1.2"}, "passed_over": {"deepspeed": ["1.1"]}}
    (tmp_path / "report.html").write_text(render_page(Upgrade(recommended=good, held_back=[bad], **versions)))
    with opened(browser, tmp_path, width=375) as page:
        titles = page.locator(".releases tr:first-child th").all_inner_texts()
        assert titles == ["1.0\nyours", "1.1\nnot tried", "1.2\nmove here", "1.3\nnot qualified"]
        assert page.locator(".releases .tile").all_inner_texts() == ["✓", "✕", "✓", "✕"]
        assert page.locator(".releases .tile").last.get_attribute("href") == "trials/bad%20one/report.html"
        expect(page.get_by_text("<script>alert(1)</script>")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_it_fits_a_phone_and_reads_without_its_script(browser, bug_a_locally):
    with opened(browser, bug_a_locally.out, width=375, java_script_enabled=False) as page:
        page.locator("#cells a").last.click()
        expect(page.locator(".cell:target")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_text_from_a_log_stays_text(browser, tmp_path):
    written(Run().set("candidate", replace(ended("crash", HOSTILE), traceback=HOSTILE)), tmp_path)
    with opened(browser, tmp_path) as page:
        expect(page.locator("pre").first).to_contain_text("</pre><script>alert(1)</script><img src=x>")
        assert page.locator("script").count() == 1
        assert page.locator("img[src=x]").count() == 0


def test_candidates_get_a_column_each_and_timing_its_charts(browser, tmp_path):
    run = Run(stacks=("baseline", "candidate-1", "candidate-2")).set("candidate-2", scaled(healthy(), 2, "grad_norm"))
    written(run, tmp_path)
    with opened(browser, tmp_path) as page:
        assert page.locator("#cells th").all_inner_texts() == ["Cell", "candidate-1", "candidate-2"]
        assert page.locator("#cells .badge").all_inner_texts() == ["✓ pass", "✕ regression"]
    written(timed(noisy(1.2, 0.01, 6), "+sweep=scaling"), tmp_path)
    with opened(browser, tmp_path) as page:
        assert [page.get_by_alt_text(words).count() for words in ("ratio with its interval", "by node count")] == [1, 2]


def test_a_thousand_cells_stay_small_and_usable(browser, tmp_path):
    run = a_thousand_cells()
    written(run, tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 15_000_000
    with opened(browser, tmp_path) as page:
        expect(page.locator("output")).to_have_text("1080 of 1080 cells")
        page.get_by_role("searchbox").fill("zero_stage=3 driver=trainer overlap_true grad_accum=8 offload=none")
        assert len(visible_cell_ids(page)) == 3
        page.locator("#cells tbody tr:visible a").last.click()
        expect(page.locator(".cell:target")).to_be_in_viewport()


def test_two_logs_that_agree_show_their_charts_and_series_at_once(browser, cli, tmp_path):
    for seed in (1, 2):
        (tmp_path / f"{seed}.jsonl").write_text(as_json_lines(training(3000, seed, parting=0.002)))
    assert cli("compare", "1.jsonl", "2.jsonl", "out=run")[0] == 0
    with opened(browser, tmp_path / "run") as page:
        expect(page.get_by_text("could have been missed")).to_be_in_viewport()
        chart = page.get_by_alt_text("Loss by step, and the difference with its band. The runs part at step")
        expect(chart).to_be_visible()
        assert chart.evaluate("image => image.naturalWidth") > 0
        expect(page.get_by_role("cell", name="Gradient norm")).to_be_visible()
