"""Known failures of a kernel, and its cases as cells."""

from itertools import count

import pytest
import torch
from verify.results import doubled, statuses

from tensorproof.conformance import verify

X = torch.linspace(1, 2, 12).reshape(3, 4)
SOME = ("example", "values/signs", "refill", "layout")


def blind_to_strides(x):
    return torch.as_strided(x, x.shape, (x.shape[1], 1)) * 2 if x.stride(0) else x * 2


def test_a_waived_case_keeps_its_status_and_the_run_goes_on():
    stopped = verify(blind_to_strides, doubled, X, cases=SOME)
    result = verify(blind_to_strides, doubled, X, cases=SOME, waivers={"layout": "dense only"})

    assert (result.ok, result.verdict, result.precision) == (True, "waived", "strict")
    failed = [cell for cell in result.cells if cell.status == "fail"]
    assert len(failed) > 1 == sum(not cell.ok for cell in stopped.cells)
    assert {(cell.waived, cell.ok) for cell in failed} == {("dense only", True)}
    assert failed[0].error_ratio > 1
    assert failed[0].failures[0].got != failed[0].failures[0].wanted
    assert f"waived {failed[0].id} (dense only)" in str(result)


def test_a_waiver_excuses_no_other_case():
    waivers = ["layout/transposed", "layout/slcied"]

    result = verify(blind_to_strides, doubled, X, cases=SOME, waivers=waivers)

    assert (result.ok, result.verdict, result.cause) == (False, "fail", "stride")
    assert result.to_json()["waivers"] == {"stale": [], "unmatched": []}
    assert "waiver layout/slcied does not cover layout/sliced/x" in result.warnings[-1]
    with pytest.raises(AssertionError, match="likely cause: stride"):
        result.cells[-1].raise_if_failed()


def test_a_waived_case_refutes_no_level_and_fails_no_case_that_borrows_its_inputs():
    def rough(x):
        return x * 2 if (x > 0).all() else (x * 2).half().float()

    result = verify(rough, doubled, X, cases=SOME, precision="strict", waivers="values/signs")

    assert (result.verdict, result.precision) == ("waived", "strict")
    assert statuses(result)["refill"] == "set-aside"


def test_waived_values_hide_no_fault_over_several_calls():
    buffer = torch.empty_like(X)

    def shares_its_output(x):
        return buffer.copy_(x * 2 if (x > 0).all() else x * 3)

    cases = ("values/signs", "values/negative", "values/positive", "interleave")
    result = verify(shares_its_output, doubled, X, cases=cases, waivers="values")

    assert (result.verdict, result.cause) == ("fail", "shared buffer")


def test_a_waived_case_does_not_make_up_for_the_lack_of_a_bound():
    def unbounded(x):
        return x / (x.exp().log() - x)

    calls = count()

    def fickle(x):
        y = unbounded(x)
        y[0, 0] = next(calls)
        return y

    result = verify(fickle, unbounded, X, cases=("repeat", "layout/transposed"), waivers="repeat")

    assert statuses(result) == {"repeat": "fail", "layout/transposed/x": "set-aside"}
    assert result.verdict == "none"
    assert "the reference's output" in result.to_json()["reason"]


def test_outdated_and_misspelled_waivers_are_reported_whatever_the_filters():
    waive = ["layout/transposed", "values/large", "layout/transpsoed"]

    result = verify(doubled, doubled, X, cases=SOME, waivers=waive)

    assert result.verdict == "pass"
    assert result.to_json()["waivers"] == {"stale": waive[:1], "unmatched": waive[2:]}
    assert "waiver layout/transposed is no longer needed" in str(result)


def test_no_verdict_is_not_waived():
    result = verify(doubled, lambda x: torch.from_numpy(x.numpy() * 2), X, waivers="*")

    assert (result.ok, result.verdict) == (False, "none")
    assert [(cell.id, cell.ok) for cell in result.cells] == [("verdict", False)]
