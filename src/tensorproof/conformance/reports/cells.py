"""One cell of any result, in the form that a user's own test can assert on."""

from dataclasses import dataclass, field
from typing import cast

from tensorproof.conformance.matrix.results import CellResult, Failure
from tensorproof.text import printable

# Neither a pass nor a failure: the subject follows another convention, or the case says nothing.
UNJUDGED = ("differs", "refused", "set-aside")


@dataclass(frozen=True)
class JudgedCell:
    """A cell of `run` or `check`, or a case of `verify`. Its `status` is true even if waived."""

    id: str
    status: str
    error_ratio: float | None = None
    """The worst error over bound, or None where no number says it."""
    failures: tuple[Failure, ...] = field(default=(), repr=False)
    waived: str | None = None
    """The reason, or else the pattern, of the waiver that covers its failure."""
    details: str = field(default="", repr=False)

    @classmethod
    def of(cls, result: CellResult, details: str) -> "JudgedCell":
        ratio, failures = cast(float | None, result.to_json()["error_ratio"]), (*result.failures,)
        return cls(result.cell.id, result.status, ratio, failures, result.waived, details)

    @property
    def ok(self) -> bool:
        """Whether it lets the run pass."""
        return self.status in ("pass", *UNJUDGED) or self.waived is not None

    def raise_if_failed(self) -> None:
        """Raise AssertionError with the printed form, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        heading = f"{self.id}: {self.status}" + (f", waived ({self.waived})" if self.waived else "")
        return printable(f"{heading}\n{self.details}".rstrip())
