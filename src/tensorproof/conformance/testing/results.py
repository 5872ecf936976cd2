"""The cells of a finished run as tests, and what each status means to pytest."""

import warnings
from collections.abc import Callable

import pytest

from tensorproof.conformance.matrix.waivers import Waiver, covering, waiver_notes
from tensorproof.conformance.reports.cells import UNJUDGED, JudgedCell
from tensorproof.conformance.reports.report import Report
from tensorproof.conformance.verification.check.outcome import CheckResult
from tensorproof.conformance.verification.verify.result import VerifyResult
from tensorproof.text import printable


def cell_tests(result: Report | CheckResult | VerifyResult) -> Callable[..., None]:
    """A test function, with a test for each cell of what `check`, `verify` or `run` returned."""
    if not isinstance(result, Report | CheckResult | VerifyResult):
        raise TypeError(
            f"cell_tests takes what check, verify or run returns, not a {type(result).__name__}"
        )
    review, cells = result.to_json()["waivers"], result.cells
    for note in waiver_notes(review):
        warnings.warn(pytest.PytestWarning(note), stacklevel=2)
    stale = [Waiver(pattern) for pattern in review["stale"]]

    @pytest.mark.parametrize("cell", cells, ids=[cell.id for cell in cells])
    def test(self: object = None, /, *, request: pytest.FixtureRequest, cell: JudgedCell) -> None:
        conclude(request, cell, covering(stale, cell.id))

    return test


def conclude(request: pytest.FixtureRequest, cell: JudgedCell, needless: Waiver | None) -> None:
    """End a test as its cell ended. `needless` is a waiver that expected it to fail."""
    if cell.status in UNJUDGED:
        pytest.skip(printable(f"{cell.status}: {cell.details}"))
    if reason := cell.waived or (cell.status == "pass" and needless):
        request.applymarker(pytest.mark.xfail(reason=printable(f"waived: {reason}")))
    if cell.status != "pass":
        pytest.fail(str(cell), pytrace=False)
