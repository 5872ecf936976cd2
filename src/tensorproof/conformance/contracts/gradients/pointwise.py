"""The gradients of the elementwise ops and of casts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorproof.conformance.contracts import backward
from tensorproof.conformance.contracts.common.bounds import Bounded, unit
from tensorproof.conformance.contracts.common.cases import (
    Cancellation,
    Cases,
    Cell,
    Gradient,
    Input,
    case,
)
from tensorproof.conformance.contracts.common.data import Fill, among, noise, normal, uniform
from tensorproof.conformance.contracts.common.dtypes import Array, name_of, wide

# A gradient is a composite, whatever its op is.
_K = 16
# A 16-bit running total of this many cotangents is far from their sum.
_MANY_ROWS = 515
_POSITIVE = uniform(0.25, 4)


def _grid(offset: float) -> Fill:
    """Values that are exact in every dtype. Grids of other offsets never meet at a kink."""
    return among([n / 4 + offset for n in range(-12, 12)])


_FIRST, _SECOND, _THIRD = _grid(1 / 16), _grid(2 / 16), _grid(3 / 16)
# No quotient of a value of `_FIRST` and one of these is whole.
_HALVES = among((-2.5, -1, -0.5, 0.5, 1.5, 2))


def _unary(fill: Fill) -> Callable[[Cell], Cases]:
    def cases(cell: Cell) -> Cases:
        x = Input(cell.dtype, (7, 19), fill)
        yield case("7x19", x)
        if cell.op == "gelu":
            yield case("7x19-tanh", x, approximate=True)
        if cell.dtype == "float32":
            yield case("7x19-transposed", x.laid("transposed"))
            yield case("0d", Input(cell.dtype, (), fill))
            yield case("empty", Input(cell.dtype, (3, 0), fill))

    return cases


def _broadcasting(*fills: Fill) -> Callable[[Cell], Cases]:
    def cases(cell: Cell) -> Cases:
        shapes: dict[str, Any] = {"67": ((67,), (67,)), "outer": ((3, 1, 5), (_MANY_ROWS, 1))}
        if cell.dtype == "float32":
            shapes |= {"0d-left": ((), (19,)), "empty": ((3, 0), (3, 1))}
        for name, (first, other) in shapes.items():
            operands = [Input(cell.dtype, other if n else first, f) for n, f in enumerate(fills)]
            condition = [Input("bool", other)] * (cell.op == "where")
            yield case(name, *condition, *operands)
        x = Input(cell.dtype, (19,), fills[0])
        if cell.op == "clip":
            yield case("only-min", x, min=Input(cell.dtype, (19,), fills[1]))
            yield case("only-max", x, max=0.5)
        elif cell.op == "pow":
            whole = Input(cell.dtype, (19,), among((-1.5, 0, 2.25)))
            yield from (case(f"to-the-{power}", whole, power) for power in (0, 1, 2, 3))
        elif cell.op != "where":
            yield case("scalar", x, 1.5)

    return cases


def _casts(cell: Cell) -> Cases:
    yield case("67", Input(cell.dtype, (67,)), cell.to_dtype)


def _from_the_result(result: Callable[[Array], Any]) -> Cancellation:
    """A slope may be taken as 1 - y * y or y - y * y, which leave the error of y * y."""

    def cancellation(g: Array, x: Array) -> Any:
        return [(x, lambda c: _K * unit(name_of(x)) * np.abs(wide(g)) * result(wide(x)) ** 2)]

    return cancellation


def as_in_backward(op: str) -> Cancellation:
    """The bound of an op's own backward op, for its first operand. The value is not taken."""
    (reference,) = (c.reference for c in backward.CONTRACTS if c.op == f"{op}_backward")

    def cancellation(g: Array, x: Array, *others: Any, **options: Any) -> Any:
        expected = reference(g, x, *others, **options)
        assert isinstance(expected, Bounded)
        return [(x, expected.error)]

    return cancellation


GRADIENTS = {
    "cast": Gradient(_casts, is_linear=True),
    "negative": Gradient(_unary(noise), is_linear=True),
    **{op: Gradient(_unary(_FIRST)) for op in ("abs", "relu", "round")},
    **{
        op: Gradient(_broadcasting(noise, noise), k, is_linear=True)
        for op, k in {"add": 0, "subtract": 0, "where": 0, "multiply": 1}.items()
    },
    "divide": Gradient(_broadcasting(noise, _POSITIVE), 6),
    # A power and a logarithm, and the power's sensitivity to its rounded exponent.
    "pow": Gradient(_broadcasting(_POSITIVE, uniform(-2, 2)), _K + 8),
    **{op: Gradient(_broadcasting(_FIRST, _HALVES), 1) for op in ("floor_divide", "remainder")},
    **{op: Gradient(_broadcasting(_FIRST, _SECOND)) for op in ("maximum", "minimum")},
    "clip": Gradient(_broadcasting(_FIRST, _SECOND, _THIRD)),
    **{op: Gradient(_unary(normal(1.5)), _K) for op in ("exp", "sin", "cos", "erf")},
    **{op: Gradient(_unary(_POSITIVE), _K) for op in ("log", "sqrt", "rsqrt")},
    "log1p": Gradient(_unary(uniform(-0.75, 4)), _K),
    "tanh": Gradient(_unary(normal(2)), _K, cancellation=_from_the_result(np.tanh)),
    "sigmoid": Gradient(
        _unary(normal(3)), _K, cancellation=_from_the_result(lambda x: 1 / (1 + np.exp(-x)))
    ),
    **{op: Gradient(_unary(normal(2)), cancellation=as_in_backward(op)) for op in ("silu", "gelu")},
}
