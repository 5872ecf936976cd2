"""JUnit XML, the terminal's findings, and the options that write files."""

import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import run_here, run_python
from reports import samples

from tensorproof.cli.common import out
from tensorproof.conformance.reports import terminal
from tensorproof.conformance.reports.junit import Entry, as_junit, report_as_junit
from tensorproof.text import printable

QUICK = ("-m", "tensorproof", "conform", "--device", "numpy", "--op", "exp", "--dtype", "f32")


def printed(report):
    with out.capture() as capture:
        for line in terminal.render(report):
            out.print(line, soft_wrap=True)
    return capture.get()


def test_junit_has_a_test_for_each_cell_and_counts_them():
    (suite,) = ElementTree.fromstring(report_as_junit(samples.mixed()))

    outcomes = {test.get("name"): [part.tag for part in test] for test in suite.iter("testcase")}
    assert {name: tags for name, tags in outcomes.items() if tags} == {
        "exp/float32/special": ["skipped"],
        "sum/int8/values": ["error"],
        "sum/float16/values": ["failure"],
        "index_select/float32/by-uint8/values": ["failure"],
        "index_select/float32/by-int64/errors": ["error"],
    }
    totals = {"tests": "9", "failures": "2", "errors": "2", "skipped": "1", "time": "1.5"}
    assert suite.attrib == {"name": "lib on cpu", **totals}
    failure = suite.find("testcase/failure")
    assert failure.attrib == {"message": "1 of 4 elements are wrong", "type": "wrong"}
    assert "audit lib --device cpu --case sum/float16/values/67" in failure.text


def test_a_subjects_text_stays_text_in_junit():
    root = ElementTree.fromstring(report_as_junit(samples.hostile()).encode())

    assert root.find(".//failure").get("message") == samples.SHOWN
    assert root.find(".//property").attrib == {"name": samples.SHOWN, "value": samples.SHOWN}
    assert f"kernel {samples.SHOWN}" in root.find(".//failure").text


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(exclude_categories=())))
def test_any_text_survives_xml(text):
    xml = as_junit(text, [Entry(text, "failure", "wrong", text, text)], {text: text})

    failure = ElementTree.fromstring(xml.encode()).find(".//failure")

    assert failure.get("message") == (failure.text or "") == printable(text)


@pytest.mark.parametrize("audit", [False, True])
def test_a_subjects_text_stays_text_in_the_terminal(audit):
    text = printed(samples.hostile(audit))

    assert f"got    {samples.SHOWN}\n" in text
    assert text.replace("\n", "").isprintable()


def test_a_message_cannot_pose_as_a_line_of_ours_or_flood_the_terminal():
    report = samples.hostile(audit=False)
    report["cells"][0]["failures"][0]["reason"] = "x\nall cells pass\n" + "y" * 10**6

    text = printed(report)

    assert "\n    all cells pass\n" in text
    assert len(text) < 5000


def test_the_terminal_gives_an_audits_findings_in_place_of_its_cells():
    text = printed(samples.mixed())

    assert "wrong sum stalls (1 cell: f16)\n  It stops growing.\n" in text
    assert "  rerun  tensorproof audit lib --device cpu --case sum/float16/values/67" in text
    assert "no uint8" not in text


def test_one_run_writes_all_three_forms(tmp_path):
    options = ("--json", "r.json", "--html", "r.html", "--junit", "r.xml")

    finished = run_python(*QUICK, *options, cwd=tmp_path)

    assert finished.returncode == 0, finished.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.html", "r.json", "r.xml"]
    ids = [cell["id"] for cell in json.loads((tmp_path / "r.json").read_text())["cells"]]
    tests = ElementTree.parse(tmp_path / "r.xml").iter("testcase")
    assert [test.get("name") for test in tests] == ids
    assert "<title>numpy: 6 of 6 cells pass</title>" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("option", ["--html", "--junit"])
def test_a_bad_path_is_refused_by_its_options_name(option, tmp_path):
    finished = run_here(*QUICK[2:], option, "no\x1bne/report", cwd=tmp_path)

    assert (finished.returncode, finished.stdout) == (2, "")
    assert finished.stderr == f"tensorproof: {option}: the folder no\\x1bne does not exist\n"
