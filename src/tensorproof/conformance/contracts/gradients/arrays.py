"""The gradients of layout, indexing, order, reductions and matrix products."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tensorproof.conformance.contracts.common.bounds import Growth, K, unit
from tensorproof.conformance.contracts.common.cases import Cases, Cell, Gradient, Input, case, given
from tensorproof.conformance.contracts.common.data import (
    Fill,
    any_bits,
    integers,
    noise,
    normal,
    planted,
    stored,
)
from tensorproof.conformance.contracts.common.dtypes import Array, Shape, name_of, wide

# A 16-bit running total of this many cotangents is far from their sum.
_MANY = 515


def _apart(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    """No two alike in any dtype, so that a small step changes no order."""
    return stored(rng.permutation(prod(shape)).reshape(shape) / 8 - 1, dtype)


def _layout(cell: Cell) -> Cases:
    x = Input(cell.dtype, (3, 1, 7))
    calls: dict[str, dict[str, tuple[Any, ...]]] = {
        "reshape": {"regrouped": (x, (7, -1)), "copied": (x.laid("scrambled"), (-1,))},
        "permute": {"rotated": (Input(cell.dtype, (3, 3, 3)), (1, -1, 0))},
        "broadcast_to": {"wider": (x, (2, 3, 5, 7)), "many": (Input(cell.dtype, (3,)), (_MANY, 3))},
        "squeeze": {"all": (x,)},
        "expand_dims": {"second": (x, 1)},
        "contiguous": {"dense": (x,), "scrambled": (x.laid("scrambled"),)},
    }
    return (case(name, *arguments) for name, arguments in calls[cell.op].items())


def _slices(cell: Cell) -> Cases:
    x = Input(cell.dtype, (3, 7))
    spans = {"inside": (2, 6, 1), "back": (5, 1, -1), "stepped": (1, 7, 2), "far-back": (6, 0, -3)}
    for name, span in (spans | {"nothing": (3, 1, 1)}).items():
        yield case(name, x, *span, axis=-1)
    yield case("transposed", x.laid("transposed"), 1, 2, axis=0)


def _concats(cell: Cell) -> Cases:
    yield case("last", [Input(cell.dtype, (2, n)) for n in (3, 0, 3, 1)], axis=-1)
    yield case("one-held", [Input(cell.dtype, (n, 2)) for n in (1, 2, 3)]).holding(1)


def _updates(cell: Cell) -> Cases:
    at = given(cell.index_dtype, 2) if cell.index_dtype else 2
    yield case("inside", Input(cell.dtype, (2, 6)), Input(cell.dtype, (2, 3)), at, axis=-1)


def _indexing(cell: Cell) -> Cases:
    """Each index comes more than once, and the last entry is never taken."""
    calls: dict[str, tuple[Shape, Shape, int]] = {"middle": ((2, 4, 2), (5,), 1)}
    if cell.index_dtype == "int64":
        calls |= {"rows": ((4, 3), (2, 3), 0), "no-picks": ((2, 3), (0,), -1)}
        calls |= {} if cell.op == "index_add" else {"many": ((3,), (_MANY,), 0)}
    for name, (shape, picks, axis) in calls.items():
        before, after = shape[:axis], shape[axis:][1:]
        values = [Input(cell.dtype, (*before, *picks, *after))] * (cell.op == "index_add")
        if cell.op == "take_along_axis":
            picks = (*before, prod(picks), *(1 for _ in after))
        index = Input(str(cell.index_dtype), picks, integers(0, shape[axis] - 2))
        yield case(name, Input(cell.dtype, shape), index, *values, axis=axis)
    if cell.op == "take_along_axis" and cell.index_dtype == "int64":
        index = Input("int64", (3, 2), integers(0, 3))
        yield case("shared-row", Input(cell.dtype, (1, 4)), index)


def _orders(cell: Cell) -> Cases:
    x, k = Input(cell.dtype, (3, 5), _apart), (2,) * (cell.op == "topk")
    yield case("rows", x, *k)
    yield case("columns", x, *k, axis=0, **({} if k else {"descending": True}))


def _reductions(fill: Fill) -> Callable[[Cell], Cases]:
    def cases(cell: Cell) -> Cases:
        x = Input(cell.dtype, (2, 3, 3), fill)
        yield case("middle", x, axis=1)
        if cell.op == "cumsum":
            yield case("long", Input(cell.dtype, (131,)))
            return
        yield case("outer-axes", x.laid("transposed"), axis=(-1, 0), keepdims=True)
        if cell.dtype == "float32":
            yield case("everything", Input(cell.dtype, (7,), fill))
            yield case("no-rows", Input(cell.dtype, (0, 3), fill), axis=1)
        if cell.op == "var":
            yield case("corrected", x, axis=-1, correction=1)
        if cell.op == "prod":
            zeros = planted(fill, ((0, 1, 1), (2, 0, 4)), 0)
            yield case("zeros", Input(cell.dtype, (2, 5), zeros), axis=1)
        if cell.op in ("max", "min"):
            # The central difference at a tie of two gives each a half.
            yield case("tie", given(cell.dtype, [1, 3, -2, 3, -2]))

    return cases


def _kept(g: Array, x: Array, axis: int | Shape | None) -> tuple[Array, int]:
    """|g| with the reduced axes back in place, and the elements in those."""
    named = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    shape = [1 if a in named else n for a, n in enumerate(x.shape)]
    return np.abs(wide(g)).reshape(shape), prod(x.shape[a] for a in named)


def _of_prod(g: Array, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    """A rounding for each of the other factors. Where one is zero, so is the error."""
    (pull, n), sizes = _kept(g, x, axis), np.abs(wide(x))
    sizes = np.where(sizes == 0, 1, sizes)
    others = sizes.prod(axis, keepdims=True) / sizes
    return [(x, lambda c: c(n) * unit(name_of(x)) * pull * others)]


def _of_var(g: Array, x: Array, axis: Any = None, correction: int = 0, **options: Any) -> Any:
    """The mean's error stands in every deviation."""
    (pull, n), u = _kept(g, x, axis), unit(name_of(x))
    size = np.broadcast_to(np.abs(wide(x)).sum(axis, keepdims=True) / n, x.shape)
    return [(x, lambda c: (c(n) + K["mean"]) * u * size * pull * 2 / (n - correction))]


def _of_logsumexp(g: Array, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    """The weights may be taken as exp(x - result), so the result's error is relative in them."""
    (pull, n), values = _kept(g, x, axis), wide(x)
    result = np.log(np.exp(values).sum(axis, keepdims=True))

    def error(c: Growth) -> Any:
        roundings = c(n) + 2 * K["exp"] + (K["log"] + 2) * np.abs(result) + 2 * np.abs(values)
        return pull * np.exp(values - result) * roundings * unit(name_of(x))

    return [(x, error)]


def _products(cell: Cell) -> Cases:
    shapes: dict[str, tuple[Shape, Shape]] = {"square": ((3, 3), (3, 3))}
    if cell.is_plain:
        shapes |= {
            "broadcast-batches": ((2, 1, 2, 3), (3, 3, 2)),
            "shared-right": ((2, 3, 2), (2, 4)),
            "vector-left": ((3,), (2, 3, 2)),
            "vector-right": ((2, 2, 3), (3,)),
            "dot": ((5,), (5,)),
            "no-rows": ((0, 3), (3, 2)),
        }
    options = {"out_dtype": cell.to_dtype} if cell.to_dtype else {}
    for name, (a, b) in shapes.items():
        yield case(name, Input(cell.dtype, a), Input(cell.with_dtype or cell.dtype, b), **options)
    if cell.to_dtype is None:
        weight = Input(cell.with_dtype or cell.dtype, (3, 2), layout="transposed")
        yield case("transposed", Input(cell.dtype, (2, 4, 3), layout="transposed"), weight)
        yield case("many-rows", Input(cell.dtype, (5, _MANY // 5, 3)), weight).holding(0)


def _quantized_products(cell: Cell) -> Cases:
    """Only x has a gradient. Rounded activations have no slope that a difference could show."""
    options = {"out_dtype": cell.to_dtype} if cell.to_dtype else {}
    per_group = Input(cell.with_dtype or cell.dtype, (19, 2), normal(0.05))
    for bits, rows, parameters in ((4, (2, 1), [per_group] * 2), (8, (), [per_group])):
        x, codes = Input(cell.dtype, (*rows, 32)), Input("uint32", (19, bits), any_bits)
        yield case(f"{bits}-bit", x, codes, *parameters, bits=bits, **options).holding(2, 3)


def _of_quantized(
    g: Array, x: Array, codes: Array, scales: Array, *biases: Array, **of: Any
) -> Any:
    """A weight is the sum of two terms, which may cancel."""
    terms = np.abs(wide(scales)) * 2 ** of["bits"] + sum(np.abs(wide(bias)) for bias in biases)
    size = (np.abs(wide(g)) @ terms).repeat(x.shape[-1] // scales.shape[1], -1)
    return [(x, lambda c: 2 * unit(name_of(x)) * size)]


_LAYOUT = ("reshape", "permute", "broadcast_to", "squeeze", "expand_dims", "contiguous")
_MOVES = {
    **dict.fromkeys(_LAYOUT, _layout),
    **dict.fromkeys(("index_select", "take_along_axis", "index_add"), _indexing),
    **dict.fromkeys(("sum", "cumsum"), _reductions(noise)),
    "slice": _slices,
    "concat": _concats,
    "slice_update": _updates,
}

GRADIENTS = {
    **{op: Gradient(cases, is_linear=True) for op, cases in _MOVES.items()},
    **dict.fromkeys(("sort", "topk"), Gradient(_orders)),
    **dict.fromkeys(("max", "min"), Gradient(_reductions(_apart))),
    "mean": Gradient(_reductions(noise), K["mean"], is_linear=True),
    "prod": Gradient(_reductions(normal(0.3, 1)), 1, cancellation=_of_prod),
    "var": Gradient(_reductions(normal(1, 2)), K["var"], cancellation=_of_var),
    "logsumexp": Gradient(_reductions(normal(2)), cancellation=_of_logsumexp),
    "matmul": Gradient(_products, 1, is_linear=True),
    "quantized_matmul": Gradient(
        _quantized_products, 1, is_linear=True, cancellation=_of_quantized
    ),
}
