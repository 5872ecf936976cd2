"""An op's contract: all that the matrix, the fuzzer and the audits know of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias

from tensorproof.conformance.contracts.common.bounds import (
    ErrorBound,
    Expected,
)
from tensorproof.conformance.contracts.common.cases import (
    FORWARD_CHECKS,
    GRADIENT,
    PLAIN,
    Case,
    Cell,
    Variant,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    Array,
)
from tensorproof.conformance.contracts.common.intervals import Interval

ExtraErrors: TypeAlias = Iterable[tuple[Array | None, ErrorBound]]
"""Operands, each with more E for its gradient."""

Cancellation: TypeAlias = Callable[..., ExtraErrors]
"""Takes the cotangent and the op's arguments."""

Formula: TypeAlias = Callable[..., Interval | Sequence[Interval]]
"""Takes the op's arguments, with an Interval for each float tensor. Reduced axes may stay."""

Fuzzer: TypeAlias = Callable[[Draft], Case]


@dataclass(frozen=True)
class Gradient:
    """What the `gradient` check needs besides an op's reference. See `differences`."""

    cases: Callable[[Cell], Iterable[Case]]
    k: int = 0
    is_linear: bool = False
    """In each element, so that one long step gives the derivative."""
    cancellation: Cancellation = field(default=lambda *arguments, **options: ())


@dataclass(frozen=True)
class Contract:
    """One op's rule. `reference` takes the op's own arguments, with NumPy arrays for tensors."""

    op: str
    dtypes: Sequence[str]
    reference: Callable[..., Expected | tuple[Expected, ...]]
    checks: Mapping[str, Callable[[Cell], Iterable[Case]]]
    variants: Callable[[str], Sequence[Variant]] = field(default=lambda dtype: (PLAIN,))
    _: KW_ONLY
    fuzz: Fuzzer
    """Drafts a random call. It has no default, so that no op goes without one."""
    gradient: Gradient | None = None
    formulas: Sequence[Formula] = ()
    """The usual ways to write it in plain steps. An op that only copies or compares has none."""
    pointwise: bool = False
    """Each result depends on the operands at its own place alone. Such ops run exhaustively."""
    audited: bool = True
    """False for an op whose arguments have a form of our own, which no library can lack."""

    def cells(self) -> Iterator[Cell]:
        for dtype in self.dtypes:
            for variant in self.variants(dtype):
                for check in self.checks:
                    yield Cell(self.op, dtype, check, *variant)
                if self.gradient and dtype in FLOATS and variant.to_dtype in (None, *FLOATS):
                    yield Cell(self.op, dtype, GRADIENT, *variant)

    def cases(self, cell: Cell) -> Iterable[Case]:
        if self.gradient and cell.check == GRADIENT:
            return self.gradient.cases(cell)
        return self.checks[cell.check](cell)


def checks(
    *makers: Callable[[Cell], Iterable[Case]],
) -> dict[str, Callable[[Cell], Iterable[Case]]]:
    """Name five case makers by the checks, in their usual order."""
    return dict(zip(FORWARD_CHECKS, makers, strict=True))
