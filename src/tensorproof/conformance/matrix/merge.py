"""One result from several runs of a cell."""

from dataclasses import replace

from tensorproof.conformance.matrix.judge import (
    GRAVEST_FIRST,
    one_of_each_cause,
    severity,
    worst_first,
)
from tensorproof.conformance.matrix.results import CellResult, Finding


def merge(*results: CellResult, keep_first: bool = False) -> CellResult:
    """The gravest status and the worst case speak for the cell.

    With `keep_first` the first result's case does so, even if a later one has a larger error.
    """
    ranked = sorted(results, key=lambda result: GRAVEST_FIRST.index(result.status))
    failures = [failure for result in ranked for failure in result.failures]
    worst = ranked[0]
    if not keep_first:
        failures = worst_first(failures)
        if worst.status != "crash":
            worst = max(ranked, key=severity)
    findings: dict[str, Finding] = {}
    for result in ranked:
        for finding in result.findings:
            findings.setdefault(finding.cause, finding)
    return replace(
        worst,
        status=ranked[0].status,
        cases=sum(result.cases for result in results),
        failed_cases=sum(result.failed_cases for result in results),
        failures=one_of_each_cause(failures),
        output=next(filter(None, (result.output for result in ranked)), None),
        failed_ids=[name for result in results for name in result.failed_ids],
        differing_ids=[name for result in results for name in result.differing_ids],
        unjudged=tuple(name for result in results for name in result.unjudged),
        findings=list(findings.values()),
    )
