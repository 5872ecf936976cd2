"""What the HTML report shows, in a real browser."""

import io
import json
from dataclasses import replace
from math import inf
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from processes import run_python
from reports import samples
from reports.browser import COLOURS, ROWS, luminance
from reports.samples import result

from tensorproof.conformance import Report, run
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix.results import STATUSES, CellResult
from tensorproof.conformance.matrix.selection import select

RELEASED = Path(__file__).parents[1] / "release/e4b12a8/reports"
EXAMPLE = Path(__file__).parents[2] / "examples/double/tensorproof_double.py"
FLAWS = """
import os

def cumsum(x, **attributes):
    print("<b>shape</b>", x.shape)
    return np.cumsum(x, attributes["axes"])

del ARITHMETIC["erf"]
ARITHMETIC |= {"exp": lambda x: np.exp(x) * 1.001, "cumsum": cumsum, "sin": lambda x: os.abort()}
"""


def entry(title):
    return f"button[title^='{title}:']"


def test_the_grids_give_each_gravest_status_and_passing_share_in_text(show):
    page = show(samples.mixed())

    assert page.run(ROWS % "#ops") == [
        ["op", "i8", "f16", "f32", "error / bound"],
        ["exp", "·", "ok", "D ✓50%", "0.75"],
        ["sum", "?", "X ✓50%", "·", "12.50"],
        ["index_select", "·", "·", "C ✓33%", ""],
    ]
    assert page.texts("#pairs h3") == ["index_select: dtype by index"]
    assert page.run(ROWS % "#pairs")[1:] == [["f32", "M ✓0%", "ok", "C ✓0%"]]
    assert page.texts("#summary")[0].startswith("lib on cpu: 4 of 9 cells pass, 1 wrong")
    lines = [line.split("\n") for line in page.texts("#statuses label")]
    assert {name.split()[0] for _, name, _ in lines} == {*STATUSES}
    assert len({meaning for *_, meaning in lines}) == len(STATUSES)
    # The one finding does not account for these.
    assert [text[0] for text in page.texts("#failures summary")] == [*"CM?D"]


def test_only_all_is_100_percent_and_only_none_is_0(show):
    def row(op, usual, odd):
        return [result(Cell(op, "int8", str(n)), usual if n else odd) for n in range(300)]

    results = row("abs", "pass", "missing") + row("sign", "missing", "pass")
    page = show(Report("d", {}, results, 0).to_json())

    assert page.texts("#ops button") == ["M ✓99%", "M ✓1%"]


def test_a_failure_is_one_click_away(show):
    page = show(samples.mixed())

    page.click("#ops button.wrong")

    (details,) = page.texts("dialog[open]")
    rerun = "tensorproof audit lib --device cpu --case sum/float16/values/67"
    for fact in ("1 of 4 elements are wrong", "got\n1.5", "wanted\n1.25", "sum stalls", rerun):
        assert fact in details
    assert page.texts("#tally") == ["1 of 2 cells pass, and 9 of 10 cases"]
    page.click("dialog button")
    assert page.texts("dialog[open]") == []


def test_no_error_is_understated_and_the_case_that_has_it_comes_first(show):
    def coarse(check, *ratios):
        cell = result(Cell("softmax", "float16", check), "differs", max(ratios))
        (first,) = cell.failures
        cell.failures = [
            replace(first, case=f"{cell.cell.id}/{r}", status="differs", error_ratio=r)
            for r in ratios
        ]
        return cell

    results = [
        result(Cell("softmax", "float32", "values"), ratio=0.3),
        coarse("special", 1.2),
        coarse("values", 1.1, 1.7),
        result(Cell("exp", "float16", "values"), "wrong", inf),
        result(Cell("exp", "float32", "values"), ratio=0.3),
    ]
    page = show(Report("cpu", {}, results, 0, library="lib").to_json())

    assert page.texts("td.error") == ["1.70", "inf"]
    page.click(entry("softmax, float16"))
    assert "error 1.70 times the bound" in page.texts("dialog summary")[0]
    assert page.texts("dialog h3.id")[0].endswith("softmax/float16/values/1.7")


def test_a_finding_leads_to_its_cells_and_says_when_its_script_is_anothers(show):
    report = samples.casts()
    page = show(report)

    page.click("#findings summary")
    assert page.texts("#findings .script") == [report["findings"][0]["script"]]
    assert page.texts(".elsewhere") == []
    page.click("#findings .openers button")
    assert page.texts("dialog[open] summary .id") == report["findings"][0]["cells"]
    notes = {}
    for dtype in ("int32", "uint64"):
        page.press("Escape")
        page.click(entry(f"cast, {dtype}"))
        page.click("dialog summary")
        notes[dtype] = page.texts(".elsewhere")

    note = "The example and its script are from another cell, cast/int32/to-bfloat16/values."
    assert notes == {"int32": [], "uint64": [note]}


def choose(page, name, value):
    page.run(f"form.elements.{name}.value = {value!r}; form.dispatchEvent(new Event('input'))")


def test_filters_narrow_everything_and_reset_undoes_them(show):
    page = show(samples.mixed())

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
    choose(page, "dtype", "float32")
    assert page.texts("#shown") == ["4 of 9 cells shown"]
    choose(page, "check", "special")
    assert page.texts("main") == ["No cell matches these filters."]
    page.click("[type=reset]")
    assert page.texts("#shown") == ["9 of 9 cells shown"]
    assert page.run("location.hash") == ""


def test_a_dtype_counts_in_any_role_and_a_hidden_status_leaves_the_shares(show):
    page = show(samples.casts())

    page.click("[value=pass]")
    assert page.run(ROWS % "#ops")[1] == ["cast", "X ✓50%", "X ✓50%", "inf"]
    choose(page, "dtype", "bfloat16")
    assert page.texts("#shown") == ["2 of 4 cells shown"]
    assert len(page.texts("#findings summary")) == 1
    page = show(samples.mixed())
    choose(page, "dtype", "uint8")
    assert page.run(ROWS % "#ops")[1:] == [["index_select", "M ✓0%", ""]]


def test_filters_and_grid_agree_after_back_and_under_any_address(show):
    page = show(samples.mixed())
    state = "[[...new FormData(form)], document.querySelector('main').innerText]"
    untouched = page.run(state)
    page.click("[value=pass]")
    page.click("[name=op]")
    page.send("Input.insertText", text="sum & exp")
    choose(page, "dtype", "float16")
    filtered = page.run(state)

    page.back()

    assert page.run(state) == filtered
    assert page.texts("#shown") == ["1 of 9 cells shown"]
    page.run("""new Promise(done => {
        addEventListener("hashchange", done);
        location.hash = "dtype=complex64&hide=%zz&check";
    })""")
    assert page.run(state) == untouched


def test_a_back_ends_fault_shows_its_traceback_output_folded_cells_and_waivers(show):
    page = show(samples.back_end())

    assert page.run(ROWS % "#ops")[1:] == [
        ["exp", "X ✓0%", "inf"],
        ["softmax", "X* ✓0%", "inf"],
        ["erf", "(X) ✓0%", "3.00"],
        ["log", "ok", "0.50"],
    ]
    assert page.texts("#findings summary small") == ["2 cells, 1 in other ops", "1 cell, 1 waived"]
    page.click("#findings summary")
    assert page.texts("#findings pre") == [samples.TRACEBACK, "about to fail\n"]
    assert page.texts("#findings .through") == ["These ops call it, and fail through it: softmax."]
    page.click("#findings .openers button:last-child")
    assert page.texts("dialog summary .id") == ["softmax/float32/values"]
    for op, selector, text in (("erf", ".waiver", "Waived: too slow"), ("log", ".output", "hi\n")):
        page.press("Escape")
        page.click(entry(f"{op}, float32"))
        assert page.texts(f"dialog {selector}") == [text]
    page.press("Escape")
    page.click("[value=folded]")
    page.click("[value=waived]")
    assert page.texts("#ops [scope=row]") == ["exp", "log"]


def test_an_absent_device_says_why_once_and_claims_no_share(show):
    report = run("cuda:99", ops="exp", dtypes="float32").to_json()
    page = show(report)

    assert page.texts("#notices p")[0] == f"Nothing ran: {report['environment']['unavailable']}"
    assert page.texts("main h2") == ["Ops by dtypes"]
    assert page.run(ROWS % "#ops")[1:] == [["exp", "?", ""]]


def test_a_run_that_stopped_says_so_and_names_the_waivers_that_should_go(show):
    report = samples.mixed() | {
        "environment": {"stopped": "a cell failed"},
        "waivers": {"stale": ["log"], "unmatched": []},
    }
    page = show(report)

    stopped, waiver = page.texts("#notices p")
    assert stopped == "The run stopped early: a cell failed"
    assert "log is no longer needed" in waiver
    assert [text[0] for text in page.texts("#failures summary")] == [*"CMD"]


def test_a_report_of_the_last_release_shows_its_worst_case_first(show):
    report = json.loads((RELEASED / "audit.json").read_text())
    page = show(report)

    assert page.run(ROWS % "#ops")[1:] == [["relu", "M ✓0%", ""], ["sum", "X ✓0%", "inf"]]
    page.click(entry("sum, float16"))
    kept = [failure["case"] for failure in report["cells"][1]["failures"]]
    assert page.texts("dialog h3.id") == [report["cells"][1]["worst_case"], *kept]
    assert page.texts("dialog code")[0].endswith("--case sum/float16/values/cancelling-down")
    page = show(json.loads((RELEASED / "conform.json").read_text()))
    assert page.texts("#ops button") == ["ok"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("sample", [samples.mixed, samples.back_end])
def test_all_text_has_enough_contrast(show, sample, scheme):
    page = show(sample(), scheme=scheme)
    brightness = imread(io.BytesIO(page.screenshot()))[..., :3].mean()
    page.click("#findings summary")
    page.click("#ops button.wrong")

    darker, lighter = np.sort(luminance(page.run(COLOURS))).T + 0.05

    assert brightness > 0.8 if scheme == "light" else brightness < 0.2
    assert len(darker) > 50
    assert (lighter / darker).min() >= 4.5  # WCAG's level AA


def test_a_subjects_text_stays_text(show):
    report = samples.hostile()
    report["cells"][0]["waived"] = samples.HOSTILE
    page = show(report)

    page.click("header summary")
    page.click("#findings summary")
    page.click("#ops button")

    assert page.run("document.querySelectorAll('img, script').length") == 2
    assert page.run("document.title").startswith(samples.SHOWN)
    shown_once = ("#environment dt", "#environment dd", ".script", "dialog .reason")
    for selector in (*shown_once, "dialog .traceback", "#findings .output"):
        assert page.texts(selector) == [samples.SHOWN]
    assert page.texts("dialog .waiver") == [f"Waived: {samples.SHOWN}"]
    assert page.texts("dialog dd")[:6] == [samples.SHOWN] * 6


def test_without_scripts_the_page_shows_the_terminals_report(show):
    page = show(samples.hostile(), scripts=False)

    (text,) = page.texts("noscript pre")

    assert text.splitlines()[1].split() == ["exp", "X", "2.00"]
    assert f"wrong {samples.SHOWN}" in text
    assert page.texts("img") == []


def test_a_half_finished_device_fits_a_phone_and_its_rows_keep_their_names(show):
    results = [CellResult(job.cell, "missing") for job in select(checks=["values"])]
    report = Report("new", {}, results, 0, lacks={"erf": ["float16", "float32"]}).to_json()
    page = show(report, width=400)

    first = len(page.texts("#failures .item"))
    page.click("#failures .more")

    assert first < len(page.texts("#failures .item")) < 200
    assert page.focused() == page.texts("#failures summary")[first]
    assert page.texts("#ops [scope=row]") == [*dict.fromkeys(r.cell.op for r in results)]
    assert page.texts("#lacks p") == ["erf in f16 f32"]
    assert page.run("document.documentElement.scrollWidth") == 400
    for title, name in (("exp, float64", "exp"), ("cast, int8, target float64", "i8")):
        at_the_edges = f"""{{
            const entry = document.querySelector("{entry(title)}");
            entry.scrollIntoView({{block: "center", inline: "end"}});
            const {{x, y}} = entry.getBoundingClientRect();
            [document.elementFromPoint(20, y + 5).innerText,
             entry.contains(document.elementFromPoint(x + 5, y + 5)),
             entry.closest(".grid").scrollLeft > 200];
        }}"""
        assert page.run(at_the_edges) == [name, True, True]
    smaller = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.send("Emulation.setDeviceMetricsOverride", **smaller)
    assert page.run("document.documentElement.scrollWidth") == 360


def test_a_real_back_end_that_crashes_raises_and_lacks_a_kernel(show, tmp_path):
    source, mark = EXAMPLE.read_text(), "\nMOVEMENT = {"
    (tmp_path / "mine.py").write_text(source.replace(mark, FLAWS + mark))
    (metadata := tmp_path / "mine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tensorproof.backends]\ndouble = mine:load\n")
    command = "conform --device double --op exp,sigmoid,sin,erf,cumsum --dtype f32 --check special"
    options = ("--workers", "1", "--json", "report.json")
    cache = {"TENSORPROOF_CACHE_DIR": str(tmp_path)}
    run_python("-m", "tensorproof", *command.split(), *options, cwd=tmp_path, env=cache)

    page = show(json.loads((tmp_path / "report.json").read_text()))

    marks = {row[0]: row[1].split()[0] for row in page.run(ROWS % "#ops")[1:]}
    assert marks == {"exp": "X", "sigmoid": "X*", "sin": "C", "erf": "M", "cumsum": "X"}
    assert page.texts("#lacks p") == ["erf in f16 bf16 f32 f64"]
    assert "SIGABRT" in page.texts("#findings summary")[0]
    page.click(entry("cumsum, float32"))
    assert page.texts("dialog .traceback")[0].endswith("KeyError: 'axes'")
    assert page.texts("dialog .output")[0].startswith("<b>shape</b> (")
    page.press("Escape")
    page.click(entry("sigmoid, float32"))
    assert "exp gives wrong values" in page.texts("dialog summary")[0]
