"""What `check` returns."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorproof.conformance.matrix.results import CellResult, Failure
from tensorproof.conformance.reports.display import counted
from tensorproof.conformance.reports.report import Report
from tensorproof.text import printable

_CELLS_LISTED = 12


class Worst(NamedTuple):
    """The failed case that is furthest from its bound, and what `fn` raised in it."""

    error_ratio: float
    failure: Failure
    raised: Exception | None


@dataclass
class Findings:
    op: str
    cells: list[CellResult] = field(default_factory=list)
    worst: Worst | None = None
    left_out: Counter[str] = field(default_factory=Counter)
    held_to: Mapping[str, object] = field(default_factory=dict)


class CheckResult:
    """What `check` found. Printed, it shows the worst case and whatever was left out."""

    def __init__(self, _findings: Findings, _report: Report) -> None:
        self._findings = _findings
        self._report = _report

    @property
    def ok(self) -> bool:
        """Whether every cell ran and passed."""
        return self._report.ok

    def raise_if_failed(self) -> None:
        """Raise AssertionError with the printed form, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            worst = self._findings.worst
            raise AssertionError(str(self)) from (worst.raised if worst else None)

    def to_json(self) -> dict[str, Any]:
        """A report in the format of `run`, with the numbers of cases `left_out`, by reason."""
        return self._report.to_json() | {"left_out": dict(self._findings.left_out)}

    def __bool__(self) -> bool:
        """`ok`, so that `assert check(...)` can fail."""
        return self.ok

    def __repr__(self) -> str:
        return printable("\n".join(_lines(self._findings)))


def _lines(findings: Findings) -> Iterator[str]:
    cells = findings.cells
    failed = [result for result in cells if result.status != "pass"]
    cases = sum(result.cases for result in cells)
    if failed:
        wrong = f"{sum(result.failed_cases for result in cells):,} of {counted(cases, 'case')}"
        yield f"{findings.op}: FAILED {len(failed):,} of {counted(len(cells), 'cell')}, {wrong}"
    else:
        yield f"{findings.op}: passed {counted(len(cells), 'cell')}, {counted(cases, 'case')}"
    if findings.worst is not None:
        yield from _worst_failure(findings.worst.failure)
    elif (nearest := max(cells, key=lambda result: result.error_ratio)).error_ratio:
        yield f"worst case {nearest.worst_case}, at {nearest.error_ratio:.2f} of its bound"
    elif not failed:
        yield "every result was exact"
    if failed:
        yield "the first failure in each cell"
        for result in failed[:_CELLS_LISTED]:
            failure = result.failures[0]
            yield f"  {failure.case}: {failure.reason.splitlines()[0]}"
        if len(failed) > _CELLS_LISTED:
            yield f"  and {len(failed) - _CELLS_LISTED:,} more cells"
    if findings.held_to:
        held = ", ".join(f"{name}={value!r}" for name, value in findings.held_to.items())
        yield f"judged only with {held}, which fn does not take"
    for reason, count in findings.left_out.items():
        yield f"left out {counted(count, 'case')}: {reason}"


def _worst_failure(failure: Failure) -> Iterator[str]:
    yield f"worst case {failure.case}"
    yield f"  {failure.reason}"
    fields = [("input", line) for line in failure.inputs]
    fields += [(name, getattr(failure, name)) for name in ("got", "wanted", "bound")]
    yield from (f"  {name:<7}{value}" for name, value in fields if value)
