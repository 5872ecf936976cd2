"""One result from several runs of a cell."""

from dataclasses import replace

from tensorproof.conformance.matrix.judge import GRAVEST_FIRST
from tensorproof.conformance.matrix.results import CellResult, Failure, Finding


def merge(*results: CellResult) -> CellResult:
    """The gravest speaks for the cell. Among equals that is the earliest, or the least accurate."""

    def rank(result: CellResult) -> tuple[int, float]:
        return GRAVEST_FIRST.index(result.status), 0 if result.failures else -result.error_ratio

    ranked = sorted(results, key=rank)
    failures: dict[str | None, Failure] = {}
    findings: dict[str, Finding] = {}
    for result in ranked:
        for failure in result.failures:
            failures.setdefault(failure.cause, failure)
        for finding in result.findings:
            findings.setdefault(finding.cause, finding)
    return replace(
        ranked[0],
        cases=sum(result.cases for result in results),
        failed_cases=sum(result.failed_cases for result in results),
        failures=list(failures.values()),
        failed_ids=[name for result in results for name in result.failed_ids],
        findings=list(findings.values()),
    )
