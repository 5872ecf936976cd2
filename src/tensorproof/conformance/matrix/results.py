"""What judging a cell yields."""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias, get_args

from tensorproof.conformance.contracts.common.cases import Cell

Status: TypeAlias = Literal["pass", "wrong", "missing", "crash", "differs", "not-run"]
STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True)
class Failure:
    """One failed case. Values are text, because JSON holds neither NaN nor every integer."""

    case: str
    reason: str
    inputs: tuple[str, ...] = ()
    got: str | None = None
    wanted: str | None = None
    bound: str | None = None
    cause: str | None = None
    """The title of the finding that it belongs to."""
    traceback: str | None = None
    output: str | None = None
    """What the case printed."""
    status: Status = "wrong"
    error_ratio: float = 0.0

    def to_json(self) -> dict[str, object]:
        ratio = self.error_ratio if 0 < self.error_ratio < math.inf else None
        return asdict(self) | {"inputs": [*self.inputs], "error_ratio": ratio}


@dataclass(frozen=True)
class Finding:
    """One cause of failure in a back end or an audited library."""

    status: Status
    cause: str
    reason: str
    example: Failure
    script: str | None = None
    """Shows `example` in the library's own API. None if the library has no such call."""
    cells: tuple[str, ...] = ()
    through: tuple[str, ...] = ()
    """Those of `cells` that belong to other ops, and fail by this cause alone."""
    partly_through: tuple[str, ...] = ()
    """Those that belong to other ops, and have further causes."""

    def outranks(self, earlier: "Finding") -> bool:
        """Whether it stands for its cause in a cell, in place of one seen there before."""
        return False

    def to_json(self) -> dict[str, object]:
        lists = {name: [*getattr(self, name)] for name in ("cells", "through", "partly_through")}
        return asdict(self) | {"example": self.example.to_json()} | lists


@dataclass
class CellResult:
    cell: Cell
    status: Status = "pass"
    cases: int = 0
    failed_cases: int = 0
    error_ratio: float = 0.0
    worst_case: str | None = None
    kernel: str | None = None
    failures: list[Failure] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """How a worker hands them over. The report lists each once, and not in its cells."""
    failed_ids: list[str] = field(default_factory=list)
    """Every case that failed, for waivers. `failures` has only a few."""
    differing_ids: list[str] = field(default_factory=list)
    """Those of them that only follow another convention, and so need no waiver."""
    unjudged: tuple[str, ...] = ()
    """The names of the cases that a crash left without a verdict."""
    output: str | None = None
    """What its cases printed, whether they passed or not."""
    waived: str | None = None
    """The reason or the pattern of the waiver that matches it."""

    def to_json(self) -> dict[str, object]:
        measured = self.status not in ("crash", "not-run") and math.isfinite(self.error_ratio)
        return {
            "id": self.cell.id,
            **self.cell._asdict(),
            "status": self.status,
            "error_ratio": self.error_ratio if measured else None,
            "worst_case": self.worst_case,
            "kernel": self.kernel,
            "cases": self.cases,
            "failed_cases": self.failed_cases,
            "failures": [failure.to_json() for failure in self.failures],
            "output": self.output,
            "waived": self.waived,
        }
