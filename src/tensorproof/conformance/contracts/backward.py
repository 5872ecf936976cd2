"""The backward ops of the activations, the loss and the embedding.

Each takes the gradient of the forward op's result, and then that op's arguments.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from math import inf, nan
from typing import Any

import numpy as np

from tensorproof.conformance.contracts import functions, indexing, softmax
from tensorproof.conformance.contracts.common.bounds import Bounded, Expected, Growth, K, unit
from tensorproof.conformance.contracts.common.cases import (
    Arguments,
    Case,
    Cases,
    Cell,
    Contract,
    Input,
    Variant,
    case,
    checks,
    in_layouts,
    neighbour,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    any_bits,
    constant,
    extremes,
    integers,
    noise,
    normal,
    planted,
    specials,
    sprinkled,
    uniform,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    INTEGERS,
    SIGNED,
    Array,
    Shape,
    limits,
    name_of,
    python_integers,
    wide,
)


def with_gradient(forward: Case, gradient: Input) -> Case:
    """The backward op's case for a call of the forward op."""
    args, kwargs = forward.inputs.args, forward.inputs.kwargs
    return replace(forward, inputs=Arguments((gradient, *args), kwargs))


def unfit_gradients(sound: Case) -> Cases:
    """The call with a gradient of another shape, and of another dtype, than the result's."""
    gradient, *others = sound.inputs.args
    longer = Input(gradient.dtype, (2, *gradient.shape))
    mixed = Input(neighbour(gradient.dtype, FLOATS), gradient.shape)
    yield case("other-shape", longer, *others, **sound.inputs.kwargs).raises(ValueError, "gradient")
    yield case("other-dtype", mixed, *others, **sound.inputs.kwargs).raises(TypeError)


def _through_gate(op: str, gradient: Array, gate: Any, opening: Any, slack: Any) -> Bounded:
    """The slope of `x * gate(x)` has two terms, which cancel where the function is least."""
    dtype, pull = name_of(gradient), wide(gradient)
    error = K[op] * unit(dtype) * (gate + np.abs(opening)) + slack
    return Bounded(
        np.asarray(pull * (gate + opening)),
        dtype,
        lambda c: np.abs(pull) * error + c.underflow(dtype),
    )


def _level(x: Array) -> Array:
    """Past 800 each slope is its limit, even in float64."""
    return np.asarray(np.clip(wide(x), -800, 800))


def _silu_backward(gradient: Array, x: Array) -> Bounded:
    z = _level(x)
    gate = functions._logistic(z)
    opening = z * gate * functions._logistic(-z)
    # As in silu: one rounding of the argument, and a gate that leaves the accumulator's range.
    moved = unit(name_of(x)) * np.abs(z * opening)
    return _through_gate("silu", gradient, gate, opening, moved + (1 + abs(z)) * functions._tail(x))


def _gelu_backward(gradient: Array, x: Array, approximate: bool = False) -> Bounded:
    z, u = _level(x), unit(name_of(x))
    # For negative x, 1 + erf cancels and leaves the error of a value near 1.
    slack = K["gelu"] * u / 2 * (z < 0)
    if approximate:
        linear, cubic = 2 * functions._TANH_SCALE * z, functions._TANH_CUBIC * z * z
        gate, stretch = functions._logistic(linear * (1 + cubic)), linear * (1 + 3 * cubic)
        opening = gate * functions._logistic(-linear * (1 + cubic)) * stretch
        # So does 1 - tanh^2, on both sides, until tanh is 1.
        slack = slack + 2 * u * np.abs(stretch) * (np.abs(z) < 8)
    else:
        gate = functions._each(math.erfc, -z / math.sqrt(2)) / 2
        opening = z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return _through_gate("gelu", gradient, gate, opening, slack)


def _slopes(
    cell: Cell, name: object, shape: Shape, fill: Fill = noise, pull: Fill = noise
) -> list[Case]:
    operands = Input(cell.dtype, shape, pull), Input(cell.dtype, shape, fill)
    tanh_form = [case(f"{name}-tanh", *operands, approximate=True)] * (cell.op == "gelu_backward")
    return [case(name, *operands), *tanh_form]


def _slope_values(cell: Cell) -> Cases:
    for size in (1, 67, 4097):
        yield from _slopes(cell, size, (size,), normal(2))
    yield from _slopes(cell, "to-12", (2049,), uniform(-12, 12))


def _slope_contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_slopes(cell, "5x37", (5, 37))[0])


def _slope_overflow(cell: Cell) -> Cases:
    fills = {"extremes": among(extremes(cell.dtype)), "any": any_bits, "to-120": uniform(-120, 120)}
    for name, fill in fills.items():
        yield from _slopes(cell, name, (259,), fill)
    yield from _slopes(cell, "past-65504", (67,), pull=uniform(55000, 65000))


def _slope_special(cell: Cell) -> Cases:
    yield from _slopes(cell, "specials", (3, 67), among(specials(cell.dtype)))
    yield from _slopes(cell, "bad-gradients", (67,), uniform(0, 3), among((nan, inf, -inf, 0.0)))
    yield from _slopes(cell, "0d", ())
    yield from _slopes(cell, "empty", (3, 0))


def _slope_errors(cell: Cell) -> Cases:
    yield from unfit_gradients(_slopes(cell, "sound", (3,))[0])
    yield case("integers", *[Input("int32", (3,))] * 2).raises(TypeError)


def _cross_entropy_backward(
    gradient: Array,
    logits: Array,
    targets: Array,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Bounded:
    dtype, weights = name_of(logits), softmax._softmax(logits)
    counted = np.asarray(python_integers(targets) != ignore_index, bool)[..., None]
    share = wide(gradient)[..., None] / (max(counted.sum(), 1) if reduction == "mean" else 1)
    excess = weights.value - (targets.astype(np.int64)[..., None] == np.arange(logits.shape[-1]))

    def error(c: Growth) -> Any:
        of_excess = weights.error(c) + 2 * K["divide"] * unit(dtype) * np.abs(excess)
        return np.where(counted, np.abs(share) * of_excess + 2 * c.underflow(dtype), 0.0)

    return Bounded(np.where(counted, share * excess, 0.0), dtype, error)


def _loss(cell: Cell, name: object, shape: Shape, *fills: Fill, **options: Any) -> Case:
    result = shape[:-1] if options.get("reduction") == "none" else ()
    forward = softmax._loss(cell, name, shape, *fills, **options)
    return with_gradient(forward, Input(cell.dtype, result, uniform(0.5, 2)))


def _loss_values(cell: Cell) -> Cases:
    yield _loss(cell, "class-ignored", (3, 23, 5), ignore_index=2)
    if cell.index_dtype == "int64":
        padded = sprinkled(integers(0, 66), (-100,), 0.3)
        for how in ("mean", "sum", "none"):
            yield _loss(cell, f"padded-{how}", (19, 67), normal(3), padded, reduction=how)
        yield _loss(cell, "one-row", (129,))
        yield _loss(cell, "one-class", (3, 1))
        yield _loss(cell, "long-rows", (5, 4099), reduction="none")


def _loss_contiguity(cell: Cell) -> Cases:
    laid = [*in_layouts(_loss(cell, "3x5x19", (3, 5, 19), reduction="none"))]
    yield from laid if cell.index_dtype == "int64" else laid[-1:]


def _loss_overflow(cell: Cell) -> Cases:
    top = min(limits(str(cell.index_dtype))[1], 300)
    # As a byte, 156 is -100: the default ignore_index, which no unsigned target may match.
    yield _loss(cell, "top-bit", (7, top + 1), normal(3, 1000), among((top, top - 99)))
    if cell.index_dtype == "int64":
        yield _loss(cell, "spread-out", (5, 67), normal(300), reduction="none")
        yield _loss(cell, "count-past-65504", (66_001, 2))


def _loss_special(cell: Cell) -> Cases:
    poisoned, first_ignored = planted(noise, 0, nan), planted(integers(0, 5), 0, 6)
    yield _loss(cell, "nan-ignored", (5, 7), poisoned, first_ignored, ignore_index=6)
    if cell.index_dtype == "int64":
        yield _loss(cell, "all-ignored", (5, 7), noise, constant(2), ignore_index=2)
        yield _loss(cell, "no-rows", (0, 7))
        yield _loss(cell, "masked", (9, 37), planted(sprinkled(noise, (-inf,), 0.3), 1, -inf))
        yield _loss(cell, "nan-and-inf", (19, 37), sprinkled(noise, (nan, inf), 0.02))


def _stray_indices(cell: Cell, make: Callable[[str, Fill], Case]) -> Cases:
    """Calls on an axis of 5 entries, whose last index lies outside it."""
    index = str(cell.index_dtype)
    for value in (5, -1 if index in SIGNED else limits(index)[1]):
        yield make(f"index_{value}", planted(integers(0, 4), -1, value)).raises(IndexError, value)


def _loss_errors(cell: Cell) -> Cases:
    yield from _stray_indices(cell, lambda name, fill: _loss(cell, name, (7, 5), noise, fill))
    yield from unfit_gradients(_loss(cell, "sound", (7, 5)))


def _index_select_backward(gradient: Array, index: Array, length: int, axis: int = 0) -> Expected:
    axis %= gradient.ndim - index.ndim + 1
    shape = (*gradient.shape[:axis], length, *gradient.shape[axis + index.ndim :])
    return indexing._index_add(np.zeros(shape, gradient.dtype), index, gradient, axis)


def _lookup(
    cell: Cell,
    name: object,
    table: Shape,
    picks: Shape,
    axis: int = 0,
    fill: Fill = noise,
    index_fill: Fill | None = None,
) -> Case:
    shape = (*table[:axis], *picks, *table[axis:][1:])
    index = Input(str(cell.index_dtype), picks, index_fill or integers(0, table[axis] - 1))
    return case(name, Input(cell.dtype, shape, fill), index, table[axis], axis=axis)


def _lookup_values(cell: Cell) -> Cases:
    yield _lookup(cell, "rows", (40, 67), (3, 19))
    if cell.index_dtype == "int64":
        yield _lookup(cell, "columns", (7, 129), (33,), -1)
        yield _lookup(cell, "middle", (3, 11, 5), (2, 7), 1)
        yield _lookup(cell, "scalar-index", (9, 5), ())
        yield _lookup(cell, "large", (65, 131), (259,))
        # 16-bit running totals stop growing at 256 or 2,048.
        yield _lookup(cell, "ones", (2,), (5000,), fill=constant(1)).exact()


def _lookup_contiguity(cell: Cell) -> Cases:
    laid = [*in_layouts(_lookup(cell, "rows", (9, 19), (7,)))]
    yield from laid if cell.index_dtype == "int64" else laid[-1:]


def _lookup_overflow(cell: Cell) -> Cases:
    top = min(limits(str(cell.index_dtype))[1], 300)
    heavy, high = among((60000.0, -60000.0, 300.0)), among((top, top // 2 + 1, 0))
    yield _lookup(cell, "top-bit", (top + 1, 5), (19,), 0, heavy, high)


def _lookup_special(cell: Cell) -> Cases:
    yield _lookup(cell, "specials", (23, 5), (31,), 0, sprinkled(noise, specials(cell.dtype), 0.5))
    if cell.index_dtype == "int64":
        yield _lookup(cell, "no-picks", (4, 3), (0,))
        yield _lookup(cell, "empty-rows", (4, 0), (3,))


def _lookup_errors(cell: Cell) -> Cases:
    yield from _stray_indices(
        cell, lambda name, fill: _lookup(cell, name, (5, 3), (7,), index_fill=fill)
    )
    gradient, index, _ = _lookup(cell, "sound", (5, 3), (2,)).inputs.args
    yield case("mismatch", Input(cell.dtype, (4, 3)), index, 5).raises(ValueError, "gradient")
    yield case("bad-axis", gradient, index, 5, axis=2).raises(ValueError)


def _every_index(dtype: str) -> list[Variant]:
    return [Variant(index_dtype=index) for index in INTEGERS]


_SLOPES = checks(_slope_values, _slope_contiguity, _slope_overflow, _slope_special, _slope_errors)
_LOSS = checks(_loss_values, _loss_contiguity, _loss_overflow, _loss_special, _loss_errors)
_LOOKUP = checks(
    _lookup_values, _lookup_contiguity, _lookup_overflow, _lookup_special, _lookup_errors
)

CONTRACTS = (
    Contract("index_select_backward", FLOATS, _index_select_backward, _LOOKUP, _every_index),
    Contract("silu_backward", FLOATS, _silu_backward, _SLOPES),
    Contract("gelu_backward", FLOATS, _gelu_backward, _SLOPES),
    Contract("cross_entropy_backward", FLOATS, _cross_entropy_backward, _LOSS, _every_index),
)
