"""Reading waivers, and what they make of a run's outcomes."""

import numpy as np
import pytest

from tensorproof.conformance import check
from tensorproof.conformance.matrix.catalog import review_results
from tensorproof.conformance.matrix.judge import Verdict, record
from tensorproof.conformance.matrix.results import CellResult, Failure
from tensorproof.conformance.matrix.selection import cases_of, select
from tensorproof.conformance.matrix.waivers import Waiver, read_waivers, waiver_notes

FILE = """\
# Known failures

exp/float16   # déjà vu
  log, log1p/*/special: no subnormals
tanh/ see #12
sin
"""
IN_FILE = (
    Waiver("exp/float16", "déjà vu"),
    Waiver("log", "no subnormals"),
    Waiver("log1p/*/special", "no subnormals"),
    Waiver("tanh", "see #12"),
    Waiver("sin"),
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding, newline):
    path = tmp_path / "known"
    path.write_bytes(FILE.replace("\n", newline).encode(encoding))
    assert read_waivers(path) == read_waivers(str(path)) == read_waivers(FILE) == IN_FILE


def test_sources_mix_and_a_pattern_counts_once():
    given = ["exp,log", {"sin": "slow", "exp": "again", "cos": None}, Waiver("erf")]
    wanted = (Waiver("exp"), Waiver("log"), Waiver("sin", "slow"), Waiver("cos"), Waiver("erf"))
    assert read_waivers(given) == wanted
    assert read_waivers({"exp, log": "why"}) == read_waivers("exp, log  why")
    assert read_waivers(None) == read_waivers([]) == read_waivers("") == ()


def test_a_program_named_after_an_op_is_no_file_of_waivers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "softmax").write_bytes(b"\x7fELF\0")
    assert read_waivers("softmax") == (Waiver("softmax"),)
    with pytest.raises(ValueError, match="softmax is not UTF-8 text"):
        read_waivers(tmp_path / "softmax")


def test_bad_waivers_are_refused_with_their_place(tmp_path):
    (tmp_path / "known.txt").write_text('exp\n"log"\n')
    with pytest.raises(ValueError, match=r"known.txt, line 2: '\"log\"' is no pattern"):
        read_waivers(tmp_path / "known.txt")
    with pytest.raises(ValueError, match=r"cannot read .*: No such file"):
        read_waivers(str(tmp_path / "absent.txt"))
    with pytest.raises(ValueError, match="no quotes or braces"):
        read_waivers("exp/{float16,bfloat16}")
    for bad in (3, b"exp", [["exp"]], {"exp": True}):
        with pytest.raises(TypeError, match="a waiver"):
            read_waivers(bad)


@pytest.mark.parametrize(
    ("pattern", "name", "is_covered"),
    [
        ("log", "log/float16/values", True),
        ("log", "log1p/float16/values", False),
        ("log*", "log1p/float16/values", True),
        ("*/float16", "log/float16/values/129", True),
        ("*/float16", "log/bfloat16/values", False),
        ("cast/*/special", "cast/float16/to-int8/special", True),
        ("log/float16/values/129", "log/float16/values", False),
        ("size/n", "size/n=17", True),
        ("layout/*/x[0]", "layout/padded/x0", True),
        ("layout/padded/x[0]", "layout/padded/x[0]", True),
    ],
)
def test_a_pattern_covers_what_it_matches_and_what_lies_under_that(pattern, name, is_covered):
    assert Waiver(pattern).covers(name) == is_covered


def reviewed(waive, failing=(), status="wrong", **filters):
    """The review of a run in which each case whose id starts with one of `failing` failed."""
    jobs, results = select(**filters), []
    for job in jobs:
        ids = [case.id(job.cell) for case in cases_of(job)]
        bad = [name for name in ids if name.startswith(failing)]
        counts = (status if bad else "pass", len(ids), len(bad))
        results.append(CellResult(job.cell, *counts, failed_ids=bad))
    return review_results(read_waivers(waive), results, jobs)


CELL = "exp/float16/values"


@pytest.mark.parametrize("status", ["wrong", "missing", "crash"])
def test_only_the_covered_failures_are_waived(status):
    review = reviewed({"exp/float16": "why"}, (CELL, "exp/float32/values"), status, ops=["exp"])
    assert {name: str(waiver) for name, waiver in review.waived.items()} == {CELL: "why"}
    assert review.to_json() == {"stale": [], "unmatched": []}


def test_what_did_not_run_is_neither_waived_nor_said_to_pass():
    review = reviewed("exp", "exp", "not-run", ops=["exp"])
    assert (review.waived, review.stale, review.unmatched) == ({}, (), ())


def test_a_cell_is_waived_by_its_cases_only_if_each_failed_one_is_covered():
    failing = (f"{CELL}/129", f"{CELL}/4097")
    partly = reviewed(failing[0], failing, ops=["exp"])
    assert (partly.waived, partly.uncovered) == ({}, failing[1:])
    assert list(reviewed(failing, failing, ops=["exp"]).waived) == [CELL]
    assert not reviewed(failing, CELL, ops=["exp"]).waived


def test_a_crash_that_left_cases_unjudged_is_waived_only_with_its_cell():
    (job,) = select(ids=[CELL])
    crash = CellResult(job.cell, "crash", 1, 1, failed_ids=[f"{CELL}/129"], unjudged=("4097",))
    assert not review_results(read_waivers(f"{CELL}/129"), [crash], [job]).waived
    assert review_results(read_waivers(CELL), [crash], [job]).waived


def test_a_case_that_only_differs_needs_no_waiver():
    (job,) = select(ids=[CELL])
    result = CellResult(job.cell)
    for name, status in ((f"{CELL}/67", "differs"), (f"{CELL}/129", "wrong")):
        record(result, name, Verdict(status, 2.0, Failure(name, "off")))
    assert review_results(read_waivers(f"{CELL}/129"), [result], [job]).waived
    assert not review_results(read_waivers(f"{CELL}/67"), [result], [job]).waived


def test_a_waiver_is_stale_once_all_that_it_covers_has_passed():
    review = reviewed(["exp/float32", f"{CELL}/129", f"{CELL}/4097"], f"{CELL}/4097", ops=["exp"])
    assert review.to_json()["stale"] == ["exp/float32", f"{CELL}/129"]
    assert "exp/float32 is no longer needed" in next(waiver_notes(review.to_json()))
    assert reviewed(CELL, ids=[CELL]).stale == (Waiver(CELL),)


def test_filters_raise_no_false_alarm():
    waive = ["exp", "log/float16", "log/*/values/129", "exp/*/exhaustive", "exp/float32/fuzz/1.2"]
    nothing = {"stale": [], "unmatched": []}
    assert reviewed(waive, ops=["exp"], dtypes=["float32"]).to_json() == nothing
    assert reviewed(CELL, ids=[f"{CELL}/129"]).to_json() == nothing
    assert reviewed(f"{CELL}/4097", f"{CELL}/129", "crash", ops=["exp"]).to_json() == nothing


def test_a_misspelled_waiver_is_reported():
    typos = ["epx", "exp/f16", "exp/int8", f"{CELL}/nope", "exp/*/valeus"]
    review = reviewed(typos, ops=["log"]).to_json()
    assert review["unmatched"] == typos
    assert "epx matches nothing" in next(waiver_notes(review))


def rough_in_16_bits(x):
    return np.exp(x) * (1.01 if x.dtype == np.float16 else 1)


def test_check_keeps_a_waived_cells_status_and_names_the_waivers_that_should_go():
    waivers = {CELL: "a table", "exp/float64/values": None, "exp/float64": None, "log": None}

    result = check("exp", rough_in_16_bits, ["float16", "float64"], "values", waivers=waivers)

    failed, passed = result.cells
    assert (result.ok, result.precision) == (True, None)
    assert (failed.id, failed.status, failed.waived, failed.ok) == (CELL, "wrong", "a table", True)
    assert (passed.status, passed.waived, passed.failures) == ("pass", None, ())
    assert failed.failures[0].case.startswith(CELL)
    assert result.to_json()["waivers"] == {"stale": ["exp/float64/values"], "unmatched": []}
    assert "passed 1 cell, and failed 1 waived cell" in str(result)


def test_checks_worst_case_is_one_that_is_not_waived():
    def kernel(x):
        return np.abs(x) * (2 if x.dtype == np.float16 else 1.001)

    result = check("abs", kernel, ["float16", "float32"], "values", waivers="*/float16")

    assert not result
    assert "worst case abs/float32/values" in str(result)
    with pytest.raises(AssertionError, match="abs/float32/values: wrong"):
        result.cells[1].raise_if_failed()
