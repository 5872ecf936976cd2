"""The table that leads from an op and its dtypes to a back end's kernels."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

from tensorproof.kernels.dtypes import INTEGERS, DType
from tensorproof.kernels.spec import Spec


@dataclass(frozen=True)
class Call:
    """One op on operands of known specs, already validated: what a builder plans for."""

    op: str
    operands: tuple[Spec, ...]
    """The tensors that were passed, in the signature's order."""
    names: tuple[str, ...]
    """The parameter of each operand. An optional one that was left out is absent."""
    outputs: tuple[Spec, ...]
    attributes: Mapping[str, Any]
    """As the rule normalised them: axes are not negative, and defaults are filled in."""
    dtype: DType
    index_dtype: DType | None
    index_parameter: str | None
    """The name of the operand that holds indices, if the op has one."""

    @property
    def output(self) -> Spec:
        return self.outputs[0]


@dataclass(frozen=True)
class Kernel:
    """A builder's answer.

    `run` takes the back end's array for each operand, then any offsets, and returns the output
    array, or a tuple of them. Unless the op is a view, outputs are new and dense.
    """

    name: str
    run: Callable[..., Any]
    notes: tuple[str, ...] = ()
    """Every copy or move that `run` adds, for `explain`."""
    temporary_bytes: int = 0
    runs_on: str = ""
    """Where, if that is not the device itself. `explain` also says so of a body that uses it."""
    program: Any = None
    """The back end's own account of what `run` does, for its `replayer`."""


@dataclass(frozen=True)
class Decline:
    """A builder's refusal. The next builder, or else the op's body, gets the call."""

    reason: str


Builder: TypeAlias = Callable[[Call], Kernel | Decline]
Cell: TypeAlias = tuple[str, DType, DType | None]


class KernelTable:
    """`(op, dtype, index dtype) -> builders`, in order of preference, for one back end."""

    def __init__(self) -> None:
        self.rows: dict[Cell, list[Builder]] = {}

    def register(self, ops: str | Iterable[str], dtypes: Iterable[DType]) -> "_Registration":
        """Decorate a builder that serves these ops in these dtypes.

        It serves every index dtype too: pairs listed by hand are how cells go missing.
        """
        names = [ops] if isinstance(ops, str) else ops
        cells = list(product(names, dtypes, (None, *INTEGERS)))

        def add(builder: Builder) -> Builder:
            for cell in cells:
                self.rows.setdefault(cell, []).append(builder)
            return builder

        return add

    def then(self, fallback: "KernelTable") -> "KernelTable":
        """A table that tries this one's builders first, and then those of `fallback`."""
        joined = KernelTable()
        for cell in self.rows | fallback.rows:
            joined.rows[cell] = self.rows.get(cell, []) + fallback.rows.get(cell, [])
        return joined

    def build(self, call: Call) -> tuple[Kernel | None, tuple[str, ...]]:
        """The first kernel offered for `call`, and why the builders before it declined."""
        reasons: list[str] = []
        for builder in self.rows.get((call.op, call.dtype, call.index_dtype), ()):
            answer = builder(call)
            if isinstance(answer, Kernel):
                return answer, tuple(reasons)
            if not isinstance(answer, Decline):
                name = getattr(builder, "__qualname__", builder)
                raise TypeError(
                    f"the builder {name} must return a Kernel or a Decline, not {answer!r:.60}"
                )
            reasons.append(answer.reason)
        return None, tuple(reasons)


_Registration: TypeAlias = Callable[[Builder], Builder]
