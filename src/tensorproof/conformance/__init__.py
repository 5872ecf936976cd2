"""The conformance matrix: every op, in every dtype, against a reference and a derived bound."""

from tensorproof.conformance.comparison.entry import compare
from tensorproof.conformance.comparison.result import CompareResult
from tensorproof.conformance.reports.cells import JudgedCell
from tensorproof.conformance.reports.difference import DiffResult, diff
from tensorproof.conformance.reports.report import Report
from tensorproof.conformance.verification.check.check_op import check
from tensorproof.conformance.verification.check.outcome import CheckResult
from tensorproof.conformance.verification.verify.entry import verify
from tensorproof.conformance.verification.verify.result import VerifyResult
from tensorproof.conformance.workers.runner import run

__all__ = [
    "CheckResult",
    "CompareResult",
    "DiffResult",
    "JudgedCell",
    "Report",
    "VerifyResult",
    "check",
    "compare",
    "diff",
    "run",
    "verify",
]
