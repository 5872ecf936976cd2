"""The HTML report, in a real browser."""

import io

import numpy as np
import pytest
from matplotlib.image import imread
from reports import samples
from reports.browser import PROGRAM, Browser

from tensorproof.conformance import Report
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import select
from tensorproof.conformance.reports.page import report_as_html

pytestmark = pytest.mark.skipif(PROGRAM is None, reason="needs Chromium or Chrome")

ROWS = """[...document.querySelectorAll("%s tr")].map(
    row => [...row.cells].map(cell => cell.innerText.trim()))"""
# Each visible text's colour, and that of the nearest painted thing behind it.
COLOURS = """[...document.querySelectorAll("body *")]
    .filter(e => e.checkVisibility() && e.firstChild?.nodeType === Node.TEXT_NODE)
    .map(element => {
        let behind = element;
        while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)")
            behind = behind.parentElement;
        return [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor]
            .map(colour => colour.match(/\\d+/g).slice(0, 3).map(Number));
    })"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Afterwards the page must have fetched nothing and raised nothing."""
    path = tmp_path / "report.html"

    def show(report, **options):
        path.write_text(report_as_html(report), "utf-8")
        browser.open(path, **options)
        return browser

    yield show
    requests = browser.events("Network.requestWillBeSent")
    assert {event["request"]["url"] for event in requests} == {path.as_uri()}
    assert browser.events("Runtime.exceptionThrown", "Log.entryAdded") == []


def test_the_grids_give_each_gravest_status_in_text(show):
    page = show(samples.mixed())

    assert page.run(ROWS % "#ops") == [
        ["op", "i8", "f16", "f32", "error / bound"],
        ["exp", "·", "ok", "D", "0.75"],
        ["sum", "?", "X", "·", "12.50"],
        ["index_select", "·", "·", "C", ""],
    ]
    assert page.texts("#pairs h3") == ["index_select: dtype by index"]
    assert page.run(ROWS % "#pairs") == [["dtype", "u8", "i32", "i64"], ["f32", "M", "ok", "C"]]
    assert page.texts("#summary")[0].startswith("lib on cpu: 4 of 9 cells pass, 1 wrong")


def test_a_failure_is_one_click_away(show):
    page = show(samples.mixed())

    page.click("#ops button.wrong")

    (details,) = page.texts("dialog[open]")
    rerun = "tensorproof audit lib --device cpu --case sum/float16/values/67"
    for fact in ("1 of 4 elements are wrong", "got\n1.5", "wanted\n1.25", "sum stalls", rerun):
        assert fact in details
    page.click("dialog button")
    assert page.texts("dialog[open]") == []


def test_the_keyboard_opens_and_closes_a_failure(show):
    page = show(samples.mixed())

    page.run('document.querySelector("#pairs button.missing").focus()')
    page.press("Enter", 13, "\r")
    assert "no uint8" in page.texts("dialog[open]")[0]
    page.press("Escape", 27)

    assert page.texts("dialog[open]") == []


def test_a_finding_shows_its_script_unchanged_and_leads_to_its_cells(show):
    report = samples.mixed()
    page = show(report)

    page.click("#findings summary")
    assert page.texts("#findings .script") == [report["findings"][0]["script"]]
    page.click("#findings details button")

    assert page.texts("dialog[open] summary .id") == ["sum/float16/values"]


def test_filters_narrow_everything_and_reset_undoes_them(show):
    page = show(samples.mixed())

    def choose(name, value):
        page.run(f"form.elements.{name}.value = {value!r}; form.dispatchEvent(new Event('input'))")

    page.click("[value=differs]")
    page.click("[name=ratios]")
    assert page.run(ROWS % "#ops")[1:3] == [
        ["exp", "·", "0.75", "0.25", "0.75"],
        ["sum", "?", "X 12.50", "·", "12.50"],
    ]
    page.click("[name=op]")
    page.send("Input.insertText", text="EX, nothing")
    assert page.texts("#ops [scope=row]") == ["exp", "index_select"]
    assert page.texts("#findings") == []
    choose("dtype", "float32")
    assert page.texts("#shown") == ["4 of 9 cells shown"]
    choose("check", "special")
    assert page.texts("main") == ["No cell matches these filters."]
    page.click("[type=reset]")
    assert page.texts("#shown") == ["9 of 9 cells shown"]


def luminance(colours):
    channels = np.divide(colours, 255)
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(show, scheme):
    page = show(samples.mixed(), scheme=scheme)
    brightness = imread(io.BytesIO(page.screenshot()))[..., :3].mean()
    page.click("#findings summary")
    page.click("#ops button.wrong")

    darker, lighter = np.sort(luminance(page.run(COLOURS))).T + 0.05

    assert brightness > 0.8 if scheme == "light" else brightness < 0.2
    assert len(darker) > 50
    assert (lighter / darker).min() >= 4.5  # WCAG's level AA


def test_a_subjects_text_stays_text(show):
    page = show(samples.hostile())

    page.click("header summary")
    page.click("#findings summary")
    page.click("#ops button")

    assert page.run("document.querySelectorAll('img, script').length") == 2
    assert page.run("document.title").startswith(samples.SHOWN)
    for selector in ("#environment dt", "#environment dd", ".script", "dialog .reason"):
        assert page.texts(selector) == [samples.SHOWN]
    assert page.texts("dialog dd")[:6] == [samples.SHOWN] * 6


def test_without_scripts_the_page_shows_the_terminals_report(show):
    page = show(samples.hostile(), scripts=False)

    (text,) = page.texts("noscript pre")

    assert text.splitlines()[1].split() == ["exp", "X", "2.00"]
    assert f"wrong {samples.SHOWN}" in text
    assert page.texts("img") == []


def test_a_whole_matrix_of_failures_fits_a_phone_and_lists_them_in_parts(show):
    results = [CellResult(job.cell, "missing") for job in select()]
    report = Report("new", {}, results, 0, lacks={"erf": ["float16", "float32"]}).to_json()
    page = show(report, width=360)

    first = len(page.texts("#failures .item"))
    page.click("#failures .more")

    assert first < len(page.texts("#failures .item")) < 200
    assert page.texts("#ops [scope=row]") == [*dict.fromkeys(r.cell.op for r in results)]
    assert page.texts("#lacks p") == ["erf in f16 f32"]
    assert page.run("document.documentElement.scrollWidth") == 360
