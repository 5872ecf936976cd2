"""The outcome of a run, as an object and as JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensorproof.conformance.matrix.results import STATUSES, CellResult, Finding
from tensorproof.conformance.matrix.waivers import Review
from tensorproof.conformance.reports.cells import JudgedCell
from tensorproof.conformance.reports.display import by_gravity, verdict

FORMAT = 1


class Report:
    """What `run` found: `ok`, a text to print, and the whole of it from `to_json`."""

    def __init__(
        self,
        _device: str,
        _environment: Mapping[str, str | int],
        _results: Sequence[CellResult],
        _seconds: float,
        *,
        library: str | None = None,
        findings: Sequence[Finding] = (),
        lacks: Mapping[str, Sequence[str]] | None = None,
        review: Review | None = None,
    ) -> None:
        self._device = _device
        self.environment = _environment
        self._results = _results
        self._seconds = _seconds
        self._library = library
        self._findings = findings
        self._lacks = lacks or {}
        self._review = review or Review({})
        for result in _results:
            if waiver := self._review.waived.get(result.cell.id):
                result.waived = str(waiver)

    @property
    def ok(self) -> bool:
        """Whether every cell ran and passed, is waived, or in an audit only `differs`."""
        return all(r.status in ("pass", "differs") or r.waived for r in self._results)

    @property
    def cells(self) -> list[JudgedCell]:
        """Each cell, with its failures as the terminal shows them."""
        from tensorproof.conformance.reports import terminal  # rich would slow each worker's start

        heading = {"library": self._library, "device": self._device}
        why_not_run = self.environment.get("unavailable", self.environment.get("stopped", ""))

        def details(result: CellResult) -> str:
            if not result.failures:
                return str(why_not_run) if result.status == "not-run" else ""
            lines = terminal.cell_failure(heading, result.to_json())
            return "\n".join(line.plain for line in lines).strip()

        return [JudgedCell.of(result, details(result)) for result in self._results]

    def raise_if_failed(self) -> None:
        """Unless `ok`, raise an AssertionError with the printed form."""
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> dict[str, Any]:
        """The report in the documented format, as plain values that `json.dump` takes."""
        return {
            "format": FORMAT,
            "library": self._library,
            "device": self._device,
            "environment": dict(self.environment),
            "summary": self._summary(),
            "lacks": {op: [*dtypes] for op, dtypes in self._lacks.items()},
            "findings": by_gravity(finding.to_json() for finding in self._findings),
            "waivers": self._review.to_json(),
            "cells": [result.to_json() for result in self._results],
        }

    def _summary(self) -> dict[str, float]:
        counts = Counter(result.status for result in self._results)
        return {
            "cells": len(self._results),
            **{status: counts[status] for status in STATUSES},
            "waived": sum(bool(result.waived) for result in self._results),
            "cases": sum(result.cases for result in self._results),
            "seconds": round(self._seconds, 2),
        }

    def __repr__(self) -> str:
        heading = {"library": self._library, "device": self._device}
        return verdict(heading | {"summary": self._summary()})

    def __str__(self) -> str:
        """The verdict, and then all that the terminal shows below its grid."""
        from tensorproof.conformance.reports import terminal

        lines = (line.plain for line in terminal.details(self.to_json()))
        return "\n".join((repr(self), *lines))
