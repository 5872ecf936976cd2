"""The outcome of a run, as an object and as JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensorproof.conformance.matrix.results import STATUSES, CellResult, Finding
from tensorproof.conformance.reports.display import by_gravity, verdict

FORMAT = 1


class Report:
    """What `run` found: `ok`, a line of text, and the whole of it from `to_json`."""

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
    ) -> None:
        self._device = _device
        self._environment = _environment
        self._results = _results
        self._seconds = _seconds
        self._library = library
        self._findings = findings
        self._lacks = lacks or {}

    @property
    def ok(self) -> bool:
        """Whether every cell ran and passed, or in an audit only `differs`."""
        return all(result.status in ("pass", "differs") for result in self._results)

    def to_json(self) -> dict[str, Any]:
        """The report in the documented format, as plain values that `json.dump` takes."""
        return {
            "format": FORMAT,
            "library": self._library,
            "device": self._device,
            "environment": dict(self._environment),
            "summary": self._summary(),
            "lacks": {op: [*dtypes] for op, dtypes in self._lacks.items()},
            "findings": by_gravity(finding.to_json() for finding in self._findings),
            "cells": [result.to_json() for result in self._results],
        }

    def _summary(self) -> dict[str, float]:
        counts = Counter(result.status for result in self._results)
        return {
            "cells": len(self._results),
            **{status: counts[status] for status in STATUSES},
            "cases": sum(result.cases for result in self._results),
            "seconds": round(self._seconds, 2),
        }

    def __repr__(self) -> str:
        heading = {"library": self._library, "device": self._device}
        return verdict(heading | {"summary": self._summary()})
