"""A cell leads with its worst case, and no form of a report understates an error."""

from math import inf

import numpy as np
import pytest
from conformance.subjects import ArrayKernel, judge, sound

from tensorproof.conformance import Report
from tensorproof.conformance.audit.subject import ExplainingSubject, LibrarySubject
from tensorproof.conformance.contracts.common.cases import Cell
from tensorproof.conformance.matrix.judge import Verdict, record
from tensorproof.conformance.matrix.merge import merge
from tensorproof.conformance.matrix.results import CellResult, Failure, Finding
from tensorproof.conformance.reports import display, terminal

CELL = Cell("exp", "float32", "values")


def recorded(*outcomes):
    """A result of cases named 0, 1, ... from each one's status, ratio and perhaps cause."""
    result = CellResult(CELL)
    for n, (status, ratio, *cause) in enumerate(outcomes):
        failure = None if status == "pass" else Failure(str(n), "why", cause=(*cause, None)[0])
        finding = Finding(status, *cause, "why", failure) if cause else None
        record(result, str(n), Verdict(status, ratio, failure, finding=finding))
    return result


def printed_error(*results, as_released=False):
    report = Report("d", {}, results, 0).to_json()
    if as_released:
        for cell in report["cells"]:
            cell["error_ratio"] = cell["error_ratio"] if cell["status"] != "differs" else None
            for failure in cell["failures"]:
                del failure["error_ratio"], failure["status"]
    return [*terminal.grid(report)][1].plain.split()[-1]


def test_the_case_with_the_cells_error_comes_first_however_late_it_runs():
    def worse_at_one_size(x):
        return sound("exp")(x) * np.float32(1.01 if x.shape == (129,) else 1.0001)

    cell = judge(CELL.id, ArrayKernel(worse_at_one_size)).to_json()

    first = cell["failures"][0]
    assert first["case"] == cell["worst_case"] == f"{CELL.id}/129"
    assert first["bound"].endswith(f"exceeded {cell['error_ratio']:.3g} times")
    ratios = [failure["error_ratio"] for failure in cell["failures"]]
    assert ratios == sorted(ratios, reverse=True)
    assert len(ratios) == 3 < cell["failed_cases"]


def test_each_cause_keeps_its_worst_case_and_none_hides_a_wrong_one():
    result = recorded(
        ("differs", 2, "a"), ("wrong", 5, "b"), ("differs", 900, "a"), ("wrong", 80, "b")
    )

    assert [(f.case, f.status) for f in result.failures] == [("3", "wrong"), ("2", "differs")]
    assert (result.worst_case, result.error_ratio) == ("3", 80)
    assert [finding.cause for finding in result.findings] == ["a", "b"]
    assert printed_error(result) == "900"


def test_a_missing_case_does_not_hide_how_wrong_another_is():
    result = recorded(("missing", inf), ("wrong", 7), ("missing", inf))

    assert (result.status, result.worst_case, printed_error(result)) == ("wrong", "1", "7.00")


def test_a_cell_that_ran_in_parts_is_as_bad_as_its_worst_part():
    mild, bad = recorded(("wrong", 2)), recorded(("pass", 0.5), ("wrong", 60))

    merged, shrunk = merge(mild, bad), merge(mild, bad, keep_first=True)

    assert (merged.error_ratio, merged.worst_case, merged.failures[0].case) == (60, "1", "1")
    assert (shrunk.error_ratio, shrunk.worst_case, shrunk.failures[0].case) == (2, "0", "0")


def test_an_error_that_no_number_says_is_not_taken_for_none():
    assert printed_error(recorded(("pass", 0.3)), recorded(("wrong", 8), ("wrong", inf))) == "inf"


@pytest.mark.parametrize("as_released", [False, True])
def test_an_error_that_only_differs_is_counted(as_released):
    class Coarse(LibrarySubject):
        def call(self, op, arguments):
            return np.float32(super().call(op, arguments) * np.float64(1 + 20 * 2**-24))

    coarse = judge(CELL.id, Coarse("numpy"))

    assert coarse.status == "differs"
    assert 1 < coarse.error_ratio <= 4
    assert coarse.failures[0].bound.endswith(f"exceeded {coarse.error_ratio:.3g} times")
    shown = printed_error(recorded(("pass", 0.3)), coarse, as_released=as_released)
    assert shown == f"{coarse.error_ratio:.2f}"


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(1, "1.00"), (1.001, "1.01"), (249.4, "249"), (8499, "8499"), (2.44e5, "2.4e5"), (inf, "inf")],
)
def test_a_figure_is_not_rounded_to_a_milder_one(ratio, text):
    assert display.ratio_text(ratio) == text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_nan_whose_payload_changed_shows_both_bit_patterns(dtype):
    def flips_a_payload_bit(x):
        out = np.array(x, order="C")
        out.view(f"u{x.itemsize}")[out != out] ^= 2
        return out

    failure = judge(f"contiguous/{dtype}/special", ArrayKernel(flips_a_payload_bit)).failures[0]

    got, wanted = (text.removeprefix("nan (bits 0x")[:-1] for text in (failure.got, failure.wanted))
    assert len(got) == len(wanted) == int(dtype[-2:]) // 4
    assert int(got, 16) ^ int(wanted, 16) == 2


def test_an_audit_writes_no_script_that_would_pass_for_a_changed_payload():
    class Canonical(ExplainingSubject):
        def call(self, op, arguments):
            result = super().call(op, arguments)
            return np.where(result != result, np.float32("nan"), result)

    (finding,) = judge("contiguous/float32/values", Canonical("numpy")).findings

    assert finding.example.got == "nan (bits 0x7fc00000)" != finding.example.wanted
    assert finding.script is None


def test_a_plain_product_may_overflow_on_the_way_but_not_give_a_finite_wrong_result():
    cell_id = "prod/float32/overflow"

    def in_lanes(x, axis):
        return x.reshape(-1, 8).prod(0).prod()

    overflowed = judge(f"{cell_id}/alternating-1000", ArrayKernel(in_lanes))
    underflowed = judge(f"{cell_id}/parts-underflow-5x200", ArrayKernel(np.prod))
    audited = judge(cell_id, LibrarySubject("numpy"))

    assert overflowed.status == "pass"
    assert (underflowed.status, underflowed.failures[0].got) == ("wrong", "0")
    assert judge(cell_id, ArrayKernel(sound("prod"))).status == "pass"
    assert audited.status == "differs"
    assert [f.cause for f in audited.failures] == ["the order of a product is unspecified"]
