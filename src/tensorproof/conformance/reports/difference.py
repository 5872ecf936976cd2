"""`tensorproof diff` as a function."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorproof.conformance.reports.display import Json
from tensorproof.conformance.reports.saved import checked_report, read_report


class _Result(Protocol):
    def to_json(self) -> dict[str, Any]: ...


_Source: TypeAlias = _Result | Json | str | os.PathLike[str]


class Change(NamedTuple):
    """One cell that changed. `old` and `new` are its states, or None where a report lacks it."""

    id: str
    change: str
    regression: bool
    old: Json | None
    new: Json | None


class DiffResult:
    """What changed between two reports. Printed, it reads as `tensorproof diff` does."""

    def __init__(self, _changes: Json) -> None:
        self._changes = _changes

    @property
    def ok(self) -> bool:
        """Whether there is no regression."""
        return not self._changes["summary"]["regressions"]

    @property
    def changes(self) -> list[Change]:
        return [Change(**change) for change in self.to_json()["changes"]]

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.regression]

    def raise_if_failed(self) -> None:
        """Raise AssertionError with the printed form, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> dict[str, Any]:
        """What `tensorproof diff --json` writes."""
        return copy.deepcopy(dict(self._changes))

    def __bool__(self) -> bool:
        """`ok`, so that `assert diff(...)` can fail."""
        return self.ok

    def __repr__(self) -> str:
        from tensorproof.conformance.reports.diff import render

        return "\n".join(line.plain for line in render(self._changes, is_command=False))


def diff(
    old: _Source, new: _Source, *, strict: bool = False, allow_lost_coverage: bool = False
) -> DiffResult:
    """Compare two reports, each a result of `run` or `check`, a saved file, or its loaded JSON.

    With `strict`, a loss of accuracy is a regression. Reports that cannot be read, or that share
    no cell, raise ValueError.
    """
    from tensorproof.conformance.reports.diff import compare  # rich would slow each worker's start

    reports = _loaded(old, "old"), _loaded(new, "new")
    return DiffResult(compare(*reports, strict=strict, allow_lost_coverage=allow_lost_coverage))


def _loaded(source: _Source, role: str) -> Json:
    if isinstance(source, str | os.PathLike):
        return read_report(Path(source).expanduser())
    if not isinstance(source, Mapping) and not hasattr(source, "to_json"):
        raise TypeError(
            f"diff: `{role}` is a report, its file or its JSON, not a {type(source).__name__}"
        )
    try:
        return checked_report(dict(source) if isinstance(source, Mapping) else source.to_json())
    except ValueError as error:
        raise ValueError(f"the {role} report: {error}") from None
