"""The HTML report, rendered in Chromium."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor
from nearkin.report import write_report

IMAGE_MARKUP, SCRIPT_MARKUP = "<img src=x onerror=alert(1)>", "</script><b>%{x} &amp; $a$"
LABELS = [IMAGE_MARKUP, "[bold]", "西瓜", SCRIPT_MARKUP]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module", params=["classification", "regression"])
def loaded_page(browser, request, tmp_path_factory):
    """Return the rendered page, and a list of its errors, dialogs and external requests."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("page") / "r.html"
    class_ids = np.arange(200) % 4
    X = pl.DataFrame(
        {IMAGE_MARKUP: class_ids + rng.random(200), "甜度": rng.random(200), SCRIPT_MARKUP: rng.choice(LABELS, 200)}
    )
    class_ids[0] = 2
    if request.param == "classification":
        write_report(AutoKNNClassifier().fit(X, pl.Series(SCRIPT_MARKUP, np.array(LABELS)[class_ids])), path)
    else:
        write_report(AutoKNNRegressor().fit(X, pl.Series(SCRIPT_MARKUP, class_ids * 1.5)), path)
    page, events = browser.new_page(viewport={"width": 1240, "height": 2400}), []
    page.on("console", lambda message: message.type == "error" and events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: (events.append("alert"), dialog.dismiss()))
    page.on(
        "request",
        lambda page_request: (
            page_request.url.startswith((path.as_uri(), "data:", "blob:")) or events.append(page_request.url)
        ),
    )
    page.goto(path.as_uri())
    page.wait_for_function("document.querySelectorAll('.xtitle').length == 5")
    return page, events


def test_report_renders_without_errors_or_requests(loaded_page):
    page, events = loaded_page
    assert page.locator(".point").count() > 400
    assert events == []


def test_report_escapes_labels(loaded_page):
    page, events = loaded_page
    assert page.inner_text("h1") == f"Predicting {SCRIPT_MARKUP}"
    assert {IMAGE_MARKUP, SCRIPT_MARKUP, "甜度"} <= {
        text.strip() for text in page.locator("svg text").all_text_contents()
    }
    page.evaluate("Plotly.Fx.hover('plot-0', [{curveNumber: 0, pointNumber: 1}])")
    assert "row" in page.text_content("#plot-0 .hovertext")
    assert page.locator("img").count() == 0 and events == []


@pytest.mark.parametrize("width", [400, 1100])
def test_report_clips_nothing(loaded_page, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 900})
    page.goto(loaded_page[0].url)
    page.wait_for_function("document.querySelectorAll('.xtitle').length == 5")
    assert page.evaluate(Path(__file__).with_name("clipping.js").read_text()) == []
    assert not page.is_visible("details table")


def test_report_renders_chinese_glyphs(loaded_page):
    if shutil.which("fc-list") and not subprocess.run(["fc-list", ":lang=zh"], capture_output=True).stdout:
        pytest.skip("no Chinese font is installed")
    page, _ = loaded_page
    render_script = """text => {
        const context = document.createElement('canvas').getContext('2d');
        context.font = getComputedStyle(document.querySelector('.xtitle')).font;
        context.fillText(text, 0, 40);
        return context.canvas.toDataURL();
    }"""
    assert len({page.evaluate(render_script, text) for text in ("甜", "度", "\U0010fffd")}) == 3
