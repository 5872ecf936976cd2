"""The gradient cases and the random calls that the elementwise families share."""

from collections.abc import Callable, Mapping

from tensorproof.conformance.contracts.common.cases import (
    Case,
    Cases,
    Cell,
    Input,
    case,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    uniform,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    Shape,
)

# A gradient is a composite, whatever its op is.
GRADIENT_K = 16

POSITIVE = uniform(0.25, 4)


def unary_gradient_cases(fill: Fill, **forms: Mapping[str, object]) -> Callable[[Cell], Cases]:
    """`forms` names further calls by their options."""

    def cases(cell: Cell) -> Cases:
        x = Input(cell.dtype, (7, 19), fill)
        yield case("7x19", x)
        yield case("3x1031", Input(cell.dtype, (3, 1031), fill))
        yield case("131x5", Input(cell.dtype, (131, 5), fill))
        for name, options in forms.items():
            yield case(f"7x19-{name}", x, **options)
            yield case(f"3x1031-{name}", Input(cell.dtype, (3, 1031), fill), **options)
        if cell.dtype == "float32":
            yield case("7x19-transposed", x.laid("transposed"))
            yield case("0d", Input(cell.dtype, (), fill))
            yield case("empty", Input(cell.dtype, (3, 0), fill))

    return cases


def fuzz_unary(draft: Draft) -> Case:
    return case("", draft.tensor("x", draft.shape()[0]))


def fuzz_operands(draft: Draft, shape: Shape, names: str, scalars: str) -> list[Input | float]:
    """Operands that broadcast to `shape`, one for each letter. One of `scalars` may be a number."""
    scalar = draft.choose.pick("scalar", ("none", *scalars), 0.25)
    return [
        draft.scalar(name) if name == scalar else draft.tensor(name, draft.narrowed(name, shape))
        for name in names
    ]


def fuzz_binary(draft: Draft) -> Case:
    return case("", *fuzz_operands(draft, draft.shape()[0], "xy", "xy"))
