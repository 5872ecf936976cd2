"""The HTML report with the keyboard alone."""

import shlex
from dataclasses import replace

import pytest
from conformance.subjects import judge
from processes import run_python
from reports import samples

from tensorproof.conformance import Report
from tensorproof.conformance.audit.subject import ExplainingSubject
from tensorproof.conformance.matrix.results import CellResult
from tensorproof.conformance.matrix.selection import select

# Whether the focused element has an outline, and nothing covers any of its corners.
IS_IN_SIGHT = """{
    const element = document.activeElement;
    const {left, right, top, bottom} = element.getClientRects()[0];
    const style = getComputedStyle(element);
    const corners = [left + 3, right - 3].flatMap(x => [[x, top + 3], [x, bottom - 3]]);
    style.outlineStyle === "solid" && parseFloat(style.outlineWidth) >= 2
        && corners.every(corner => element.contains(document.elementFromPoint(...corner)));
}"""
OUTCOME_OF_COPYING = """new Promise(function poll(done) {
    const {value} = document.activeElement.nextElementSibling;
    value ? done(value) : setTimeout(poll, 10, done);
})"""


def tab_to(page, start):
    for _ in range(20):
        page.press("Tab")
        assert page.run(IS_IN_SIGHT), page.focused()
        if page.focused().startswith(start):
            return
    pytest.fail(f"Tab does not reach {start!r}")


def test_the_first_finding_is_two_keys_away_and_its_copied_script_shows_the_fault(show, tmp_path):
    stalled = judge("sum/float16/values/ones-down-columns", ExplainingSubject("numpy"))
    finding = replace(stalled.findings[0], cells=(stalled.cell.id,))
    page = show(Report("cpu", {}, [stalled], 0, library="numpy", findings=[finding]).to_json())

    page.press("Tab", "Enter")
    assert finding.cause in page.focused()
    page.press("Enter", "Tab")
    assert page.focused() == "Copy the script"
    page.press("Enter")
    assert page.run(OUTCOME_OF_COPYING) == "Copied"
    (tmp_path / "copied.py").write_text(page.clipboard())

    ran = run_python(tmp_path / "copied.py")
    assert ran.stdout == f"got 2048.0 wanted {finding.example.wanted}\n"
    assert ran.stderr.endswith("AssertionError\n")


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_a_failures_command_is_copied_from_the_grid(show, has_clipboard_api):
    device = f"device {has_clipboard_api}"  # so that an earlier copy cannot pass for this one
    page = show(samples.mixed() | {"device": device})
    if not has_clipboard_api:
        page.run("delete Navigator.prototype.clipboard")

    tab_to(page, "Ops by dtypes")
    page.press("Enter", "ArrowDown", "Enter")
    tab_to(page, "Copy the command")
    page.press(" ")
    assert page.run(OUTCOME_OF_COPYING) == "Copied"

    command = ["tensorproof", "audit", "lib", "--device", device, "--case", "sum/float16/values/67"]
    assert shlex.split(page.clipboard()) == command
    page.press("Escape")
    assert page.texts("dialog[open]") == []
    assert page.focused().startswith("sum, float16: wrong. 1 of 2 cells pass")


def test_a_grid_is_one_stop_for_tab_and_the_arrows_reach_every_entry(show):
    page = show(samples.mixed())
    tab_to(page, "Ops by dtypes")
    page.press("Enter")

    for key, title in (
        ("ArrowLeft", "exp, float16"),
        ("ArrowRight", "exp, float32"),
        ("ArrowDown", "sum, float16"),  # the nearest, since this row has no float32
        ("ArrowUp", "exp, float32"),
        ("Ctrl+End", "index_select, float32"),
        ("ArrowUp", "sum, float16"),
        ("Home", "sum, int8"),
        ("Tab", "index_select, float32, index uint8"),
        ("End", "index_select, float32, index int64"),
        ("Shift+Tab", "sum, int8"),
    ):
        page.press(key)
        assert page.focused().partition(":")[0] == title, key


def test_on_a_phone_the_focus_never_hides_under_the_names_of_the_rows(show):
    results = [CellResult(job.cell) for job in select(checks=["contiguity"])]
    page = show(Report("d", {}, results, 0).to_json(), width=400, height=500)

    page.press("Tab", "Enter")
    for key in ("End", *["ArrowLeft"] * 6, "Home", *["PageDown"] * 3, "End", "Ctrl+Home"):
        before = page.focused()
        page.press(key)
        assert page.focused() != before
        assert page.run(IS_IN_SIGHT), page.focused()
    page.press("End")
    assert (
        page.run("document.querySelector('#ops th:last-child').getBoundingClientRect().right") < 400
    )
