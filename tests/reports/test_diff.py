"""`tensorproof diff`, and the reading of saved reports."""

import json
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import run_here
from reports import samples

from tensorproof import conformance
from tensorproof.conformance import check
from tensorproof.conformance.reports import diff, saved
from tensorproof.conformance.reports.saved import read_report

TEXT = json.dumps(samples.mixed(), indent=1)


def cell(status="pass", ratio=None, **others):
    return {"id": "exp/float32/values", "status": status, "error_ratio": ratio, **others}


def save(path, *cells):
    common = cell() | {"id": "log/float32/values"}
    path.write_text(json.dumps({"format": 1, "cells": [common, *filter(None, cells)]}))
    return path


def command(*arguments, cwd):
    return run_here("diff", *arguments, cwd=cwd)


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        *((cell(), cell(s), "broke") for s in ("wrong", "missing", "crash", "differs", "not-run")),
        *((cell(s), cell(), "mended") for s in ("wrong", "missing", "crash", "differs")),
        *((cell(s), cell(s), None) for s in ("pass", "wrong", "missing", "crash", "not-run")),
        (cell("missing"), cell("wrong"), "broke"),
        (cell("wrong"), cell("crash"), "broke"),
        (cell("crash"), cell("not-run"), "broke"),
        (cell("wrong"), cell("missing"), "improved"),
        (cell("not-run"), cell("wrong"), "broke"),
        (cell("not-run"), cell(), "added"),
        (None, cell("wrong"), "broke"),
        (None, cell(), "added"),
        (cell(), None, "removed"),
        (cell("wrong", check="fuzz"), None, "removed"),
        (cell("not-run"), None, None),
        (cell(cases=9), cell(cases=8), "lost-cases"),
        (cell(cases=9), cell(), "lost-cases"),
        (cell(cases=9), cell(cases=10), None),
        (cell(cases=9, check="fuzz"), cell(cases=8, check="fuzz"), None),
        (cell(cases=9), cell("crash", cases=1), "broke"),
        (cell("wrong", cases=9, failed_cases=1), cell(cases=8), "lost-cases"),
        (cell("wrong", cases=9, failed_cases=1), cell("wrong", cases=5, failed_cases=2), "broke"),
        (cell("wrong", cases=9, failed_cases=1), cell("wrong", cases=9, failed_cases=2), "broke"),
        (cell("wrong", failed_cases=2), cell("wrong", failed_cases=1), "improved"),
        (cell("wrong", cases=9, failed_cases=1), cell("wrong", cases=20, failed_cases=2), None),
        (cell("wrong", cases=8, failed_cases=1), cell("wrong", cases=9, failed_cases=3), "broke"),
        (cell(ratio=0.1), cell(ratio=0.2), "lost-accuracy"),
        (cell(ratio=0), cell(ratio=0.5), "lost-accuracy"),
        (cell("wrong", 3), cell("wrong", 30), "lost-accuracy"),
        (cell("wrong", 3), cell("wrong"), "lost-accuracy"),
        (cell("wrong"), cell("wrong", 3), None),
        (cell("differs", 1.2), cell("differs", 3.9), "lost-accuracy"),
        (cell("differs"), cell("differs", 3.9), None),
        (cell("missing", 0.5), cell("missing"), None),
        (cell(ratio=0.5), cell(ratio=0.9), None),
        (cell(ratio=0.001), cell(ratio=0.005), None),
        (cell(ratio=0.9), cell(ratio=0.1), None),
        (cell(ratio=0.1, check="fuzz"), cell(ratio=0.9, check="fuzz"), None),
        (cell(check="fuzz"), cell("wrong", check="fuzz"), "broke"),
    ],
)
def test_each_change_has_its_kind(old, new, change, tmp_path):
    reports = [read_report(save(tmp_path / "report", side)) for side in (old, new)]

    found = diff.compare(*reports)

    assert [entry["change"] for entry in found["changes"]] == [change] * bool(change)
    assert found["summary"]["regressions"] == (change in ("broke", "removed", "lost-cases"))
    lenient = diff.compare(*reports, allow_lost_coverage=True)["summary"]["regressions"]
    assert lenient == (change == "broke")
    strict = diff.compare(*reports, strict=True)["summary"]["regressions"]
    assert strict == (change in ("broke", "removed", "lost-cases", "lost-accuracy"))
    assert ("exp/float32" in "".join(map(str, diff.render(found)))) == bool(change)


def test_known_failures_pass_and_a_new_one_fails(tmp_path):
    (tmp_path / "old.json").write_text(TEXT)
    new = samples.mixed()
    new["environment"]["lib"] = "2.1"
    new["cells"][0] |= {"status": "wrong", "failures": [{"reason": samples.HOSTILE}]}
    new["cells"][1]["error_ratio"] = 0.875
    new["cells"][4]["status"] = "pass"
    (tmp_path / "new.json").write_text(json.dumps(new))

    same = command("old.json", "old.json", cwd=tmp_path)
    worse = command("old.json", "new.json", "--json", "d.json", "--junit", "d.xml", cwd=tmp_path)

    assert (same.returncode, worse.returncode, worse.stderr) == (0, 1, "")
    assert same.stdout.endswith("No regression in 9 cells: no change\n")
    assert [line for line in worse.stdout.splitlines() if line] == [
        "lib on cpu -> lib on cpu",
        "  lib: 2.0 -> 2.1",
        "Broke (1)",
        "  exp/float16/values: pass -> wrong",
        f"    {samples.SHOWN}",
        "Lost accuracy (1)",
        "  exp/float32/values: error over bound 0.25 -> 0.875",
        "Mended (1)",
        "  cause: sum stalls (1 cell)",
        "  sum/float16/values: wrong -> pass",
        "1 regression in 9 cells: 1 broke, 1 lost accuracy, 1 mended",
    ]
    assert json.loads((tmp_path / "d.json").read_text())["summary"]["mended"] == 1
    (suite,) = ElementTree.parse(tmp_path / "d.xml").getroot()
    assert [suite.get(n) for n in ("tests", "failures", "errors", "skipped")] == [*"9104"]


@pytest.mark.parametrize("options", [[], ["--strict"], ["--strict", "--allow-lost-coverage"]])
def test_coverage_that_vanishes_fails_unless_it_is_allowed(options, tmp_path):
    save(tmp_path / "old", cell(cases=9), *(cell() | {"id": f"op{n}"} for n in range(6)))
    save(tmp_path / "new", cell(cases=8))
    count = 0 if "--allow-lost-coverage" in options else 7

    finished = command("old", "new", *options, "--json=d.json", "--junit=d.xml", cwd=tmp_path)

    assert finished.returncode == bool(count) == ("--allow-lost-coverage" in finished.stdout)
    assert "exp/float32/values: pass in 9 -> pass in 8 cases" in finished.stdout
    assert "op5: pass -> absent" in finished.stdout
    summary = json.loads((tmp_path / "d.json").read_text())["summary"]
    assert [summary[name] for name in ("regressions", "removed", "lost-cases")] == [count, 6, 1]
    (suite,) = ElementTree.parse(tmp_path / "d.xml").getroot()
    totals = [int(suite.get(name)) for name in ("tests", "failures", "skipped")]
    assert totals == [8, count, 0 if count else 6]


def test_allowing_lost_cases_hides_no_loss_of_accuracy(tmp_path):
    sides = cell(ratio=0.1, cases=9), cell(ratio=0.9, cases=8)
    reports = [read_report(save(tmp_path / "report", side)) for side in sides]

    [change] = diff.compare(*reports, strict=True, allow_lost_coverage=True)["changes"]

    assert (change["change"], change["regression"]) == ("lost-accuracy", True)


def test_a_long_list_is_cut_short_unless_all_is_asked_for(tmp_path):
    many = [cell("wrong") | {"id": f"op{n}"} for n in range(30)]
    found = diff.compare(
        read_report(save(tmp_path / "a")), read_report(save(tmp_path / "b", *many))
    )

    short, whole = ("\n".join(map(str, diff.render(found, show_all=a))) for a in (False, True))

    assert (short.count("absent -> wrong"), whole.count("absent -> wrong")) == (20, 30)
    assert "and 10 more" in short


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("old.json cut.json", "cut.json: it is truncated"),
        ("old.json other.json", "no cell in common"),
        ("old.json old.json --json old.json", "is a file that the command reads"),
    ],
)
def test_trouble_is_one_line_and_no_regression(arguments, hint, tmp_path):
    (tmp_path / "old.json").write_text(TEXT)
    (tmp_path / "cut.json").write_text(TEXT[:-40])
    save(tmp_path / "other.json")

    finished = command(*arguments.split(), cwd=tmp_path)

    assert (finished.returncode, finished.stdout, finished.stderr.count("\n")) == (2, "", 1)
    assert hint in finished.stderr
    assert (tmp_path / "old.json").read_text() == TEXT


BAD_FILES = {
    "it is empty": b" \n",
    "truncated or not JSON": b"\x89PNG\xff",
    "format is 2, and this tensorproof reads up to 1": b'{"format": 2, "results": []}',
    "not a report of": b'{"format": 1, "rows": []}',
    "nested too deeply": b"[" * 500_000,
    "cell number 1 has no `id`": b'{"format": 1, "cells": [3]}',
    "twice": json.dumps({"format": 1, "cells": [cell(), cell()]}).encode(),
    "`status` must be one of": TEXT.replace('"crash",', '"odd",').encode(),
    "`error_ratio` must be finite": TEXT.replace("12.5", "NaN").encode(),
    "`error_ratio` cannot be '12'": TEXT.replace("12.5", '"12"').encode(),
    "at most 1 MiB": b" " * 2**20 + b"{}",
}


@pytest.mark.parametrize("hint", BAD_FILES)
def test_a_bad_report_is_refused_with_its_name_and_the_cause(hint, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "LARGEST_BYTES", 2**20)
    (tmp_path / "bad.json").write_bytes(BAD_FILES[hint])

    with pytest.raises(ValueError, match=f"bad.json: .*{hint}"):
        read_report(tmp_path / "bad.json")


@pytest.mark.parametrize(("name", "hint"), [("none", "No such file"), ("", "Is a directory")])
def test_a_path_that_cannot_be_read_is_refused(name, hint, tmp_path):
    with pytest.raises(ValueError, match=hint):
        read_report(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "saved").write_text(TEXT, encoding, newline="\r\n")

    assert read_report(tmp_path / "saved") == read_report(tmp_path / "clean")


ODD_VALUES = st.sampled_from([None, True, -1, 10**400, 0.5, "", "\ud800", [], [[]], {}, {"": []}])


@given(st.data())
def test_a_report_with_any_field_spoiled_is_compared_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "spoiled.json"
    path.write_text(TEXT)
    old, report = read_report(path), samples.mixed()
    wrong = report["cells"][4]
    record = data.draw(st.sampled_from([report, wrong, wrong["failures"][0]]))
    record[data.draw(st.sampled_from([*record]))] = data.draw(ODD_VALUES)
    path.write_text(json.dumps(report))

    new = found = None
    with suppress(ValueError):
        new = read_report(path)
        found = diff.compare(old, new)

    if found is not None:
        assert "".join(map(str, diff.render(found))).encode()
        assert len(ElementTree.fromstring(diff.diff_as_junit(found, new).encode())) == 1


def test_the_function_takes_results_files_and_json(tmp_path):
    old, new = (check("abs", fn, "int8", "values") for fn in (lambda x: abs(x), lambda x: +x))
    path = tmp_path / "old.json"
    path.write_text(json.dumps(old.to_json()))

    found = conformance.diff(old, new)

    assert (found.ok, bool(found), bool(conformance.diff(new, old))) == (False, False, True)
    (change,) = found.regressions
    assert (change.id, change.change, change.new["status"]) == ("abs/int8/values", "broke", "wrong")
    for source in (path, str(path), json.loads(path.read_text())):
        assert conformance.diff(source, new).to_json() == found.to_json()
    with pytest.raises(AssertionError, match="abs/int8/values: pass -> wrong"):
        found.raise_if_failed()
    with pytest.raises(ValueError, match="the new report: it is not a report"):
        conformance.diff(old, {})
    with pytest.raises(TypeError, match="`old` is a report"):
        conformance.diff(None, new)


def report(*cells, **others):
    return {"format": 1, "cells": [*cells], **others}


@pytest.mark.parametrize(
    ("new", "is_regression"),
    [
        (cell("wrong", cases=9, waived="known"), False),
        (cell("crash", cases=1, waived="known"), False),
        (cell("wrong", cases=8, waived="known"), True),
        (cell("not-run", waived="known"), True),
    ],
)
def test_a_waiver_lets_a_cell_break_but_not_lose_coverage(new, is_regression):
    waivers = {"stale": ["log"], "unmatched": []}

    found = conformance.diff(report(cell(cases=9)), report(new, waivers=waivers), strict=True)

    assert [change.regression for change in found.changes] == [is_regression]
    assert "(waived: known)" in str(found)
    assert "waiver log is no longer needed" in str(found)


def test_changes_are_traced_to_their_causes():
    ids = ["softmax/float32/values", "exp/float32/values"]
    finding = {"cause": "exp gives wrong values", "cells": ids, "through": ids[:1]}
    sound = report(*(cell(id=name) for name in ids))
    broken = report(*(cell("wrong", id=name) for name in ids), findings=[finding])

    found = conformance.diff(sound, broken)

    assert found.to_json()["causes"] == [finding | {"change": "broke"}]
    assert "cause: exp gives wrong values (2 cells, 1 of them only through it)" in str(found)
    assert str(found).index(ids[1]) < str(found).index(ids[0])
    assert conformance.diff(broken, sound).to_json()["causes"] == [finding | {"change": "mended"}]
    # An older report has no findings, and its failures are no less known for that.
    assert conformance.diff(broken | {"findings": []}, broken).to_json()["causes"] == []
