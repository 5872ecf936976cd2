"""Judge one job in this process."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorproof.conformance.contracts.common.cases import Case
from tensorproof.conformance.matrix import huge
from tensorproof.conformance.matrix.diagnosis import DiagnosingSubject
from tensorproof.conformance.matrix.findings import as_crash
from tensorproof.conformance.matrix.judge import judge_cases
from tensorproof.conformance.matrix.results import CellResult, Failure
from tensorproof.conformance.matrix.selection import Job, cases_of
from tensorproof.conformance.matrix.subject import Subject


class Answer(NamedTuple):
    result: CellResult
    is_last: bool
    """The device is lost or the process is tainted, so no other job may follow."""
    rest: tuple[str, ...] = ()
    """The cell's cases that are left for another process."""


def judge_job(
    job: Job, subject: Subject, announce: Callable[[str], None] = lambda case_id: None
) -> Answer:
    """`announce` hears each case's id before it runs."""
    fatal: list[str] = []
    cases = iter(cases_of(job))

    def while_the_process_is_sound() -> Iterator[Case]:
        for case in cases:
            yield case
            if subject.is_lost():
                fatal.append(case.id(job.cell))
            if fatal or subject.is_tainted():
                return

    if job.cell.check in huge.CHECKS:
        result = huge.judge(job.cell, while_the_process_is_sound(), subject, announce)
    else:
        (result,) = judge_cases(job.cell, while_the_process_is_sound(), [subject], announce)
    rest = tuple(case.name for case in cases)
    if fatal:
        crash = replace(_lost(result, fatal[0]), unjudged=rest)
        return Answer(
            as_crash(crash, None) if isinstance(subject, DiagnosingSubject) else crash, True
        )
    return Answer(result, subject.is_tainted(), rest)


def _lost(result: CellResult, case_id: str) -> CellResult:
    """The cell as a crash, with the failure that cost the device first."""
    reason = "it left the device unusable"
    seen = next((failure for failure in result.failures if failure.case == case_id), None)
    fatal = replace(seen, reason=f"{reason}: {seen.reason}") if seen else Failure(case_id, reason)
    failures = [
        replace(fatal, status="crash"),
        *(failure for failure in result.failures if failure is not seen),
    ]
    count = max(result.failed_cases, len(failures))
    return replace(
        result, status="crash", failed_cases=count, worst_case=case_id, failures=failures
    )
