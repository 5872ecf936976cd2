"""Reductions over any axes, and the running sum. `axis=None` reduces them all."""

import math
from collections.abc import Callable

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import (
    Forward,
    Pullbacks,
    gradient_of,
)
from tensorproof.kernels.constants import constant
from tensorproof.kernels.declare import composite, primitive
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.op import Result, Rule, result
from tensorproof.kernels.ops import layout
from tensorproof.kernels.ops.casting import cast, widen
from tensorproof.kernels.ops.elementwise import exp, isfinite, isnan, log, maximum, sqrt, where
from tensorproof.kernels.ops.layout import broadcast_to, concat, permute, reshape
from tensorproof.kernels.ops.scaling import join_exponent, power_of_two, split_exponent
from tensorproof.kernels.rules import Axes
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Tensor


def _reduction_rule(
    out: Callable[[DType], DType] = lambda dtype: dtype,
    allowed: tuple[DType, ...] = dtypes.ALL,
    *,
    has_identity: bool = True,
) -> Rule:
    def rule(x: Spec, axis: Axes, keepdims: bool) -> Result:
        rules.require_dtype(x, allowed)
        axes = tuple(sorted(rules.as_axes(axis, x)))
        if not has_identity and _count(x, axes) == 0:
            raise ValueError(f"needs at least one element along axes {list(axes)}, got {x}")
        if rules.as_flag(keepdims, "keepdims"):
            shape = [1 if a in axes else n for a, n in enumerate(x.shape)]
        else:
            shape = [n for a, n in enumerate(x.shape) if a not in axes]
        return result(x.like(shape, out(x.dtype)), axes=axes)

    return rule


def _count(x: Spec, axis: Axes) -> int:
    return math.prod(x.shape[a] for a in rules.as_axes(axis, x))


_total_rule = _reduction_rule(dtypes.total_dtype)
_extreme_rule = _reduction_rule(has_identity=False)
_position_rule = _reduction_rule(lambda _: dtypes.int64, has_identity=False)
_truth_rule = _reduction_rule(lambda _: dtypes.bool_)
_float_rule = _reduction_rule(allowed=dtypes.FLOATS)


def _reduced(forward: Forward) -> tuple[Shape, int, Callable[[Tensor], Tensor]]:
    """The axes, the elements in them, and a function that gives a result those axes back."""
    axes, shape = forward.call.attributes["axes"], forward.call.operands[0].shape
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    count = math.prod(shape[axis] for axis in axes)
    return axes, count, lambda g: g if g.shape == kept else reshape(g, kept)


@primitive(_total_rule)
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum. Integers and bools give int64, or uint64 if unsigned."""
    raise NotImplementedError


@gradient_of("sum")
def _sum_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    (_, _, restored), shape = _reduced(forward), x.shape
    return {"x": lambda g: broadcast_to(restored(g), shape)}


@primitive(_total_rule)
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product. Integers and bools give int64, or uint64 if unsigned."""
    raise NotImplementedError


@gradient_of("prod")
def _prod_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    axes, count, _ = _reduced(forward)
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)

    def of_x(g: Tensor) -> Tensor | None:
        if x.size == 0:
            return None
        moved = permute(widen(x), order)
        others = _product_of_the_others(*split_exponent(reshape(moved, (-1, count))))
        fraction, exponent = split_exponent(reshape(widen(g), (-1, 1)))
        rows = join_exponent(fraction * others[0], exponent + others[1])
        return permute(reshape(rows, moved.shape), rules.inverse_permutation(order))

    return {"x": of_x}


def _product_of_the_others(fraction: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    """Along each row, by halves. Dividing the whole product would fail at a zero.

    The exponents are summed apart, so that no partial product leaves the range.
    """
    rows, n = fraction.shape

    def column(value: int, like: Tensor) -> Tensor:
        return broadcast_to(constant(value, like.dtype, like.device), (rows, 1))

    def halves(x: Tensor, filler: int) -> Tensor:
        return reshape(concat([x, column(filler, x)], 1) if n % 2 else x, (rows, 2, -1))

    if n == 1:
        return column(1, fraction), column(0, exponent)
    fractions, exponents = halves(fraction, 1), halves(exponent, 0)
    paired, carry = split_exponent(fractions[:, 0] * fractions[:, 1])
    outside, power = _product_of_the_others(paired, exponents[:, 0] + exponents[:, 1] + carry)
    return (
        reshape(outside[:, None] * fractions[:, ::-1], (rows, -1))[:, :n],
        reshape(power[:, None] + exponents[:, ::-1], (rows, -1))[:, :n],
    )


@primitive(_extreme_rule)
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element. NaN propagates."""
    raise NotImplementedError


@primitive(_extreme_rule)
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element. NaN propagates."""
    raise NotImplementedError


@gradient_of("max", "min")
def _extreme_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    (axes, _, restored), y = _reduced(forward), forward.output

    def of_x(g: Tensor) -> Tensor:
        wins = (x == restored(y)) | isnan(x)
        ties = cast(sum(wins, axes, keepdims=True), dtypes.accumulator(x.dtype))
        return where(wins, cast(widen(restored(g)) / ties, x.dtype), 0)

    return {"x": of_x}


@primitive(_position_rule)
def argmax(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The row-major position, within the reduced axes, of the first NaN or else first maximum."""
    raise NotImplementedError


@primitive(_position_rule)
def argmin(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The row-major position, within the reduced axes, of the first NaN or else first minimum."""
    raise NotImplementedError


def _cumsum_rule(x: Spec, axis: int) -> Result:
    return result(x.like(dtype=dtypes.total_dtype(x.dtype)), axis=rules.as_axis(axis, x))


@primitive(_cumsum_rule)
def cumsum(x: Tensor, axis: int = -1) -> Tensor:
    """The running sum along `axis`, in the dtype that `sum` gives."""
    raise NotImplementedError


@gradient_of("cumsum")
def _cumsum_gradient(forward: Forward, x: Tensor, axis: int) -> Pullbacks:
    def flipped(values: Tensor) -> Tensor:
        return layout.slice(values, step=-1, axis=axis)

    return {"x": lambda g: flipped(cumsum(flipped(g), axis))}


@composite(_truth_rule)
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return sum(cast(x, dtypes.bool_), axis, keepdims) > 0


@composite(_truth_rule)
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return sum(cast(x, dtypes.bool_), axis, keepdims) == _count(x._spec, axis)


@composite(_float_rule)
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean; of no elements, NaN."""
    return cast(sum(widen(x), axis, keepdims) / _count(x._spec, axis), x.dtype)


@gradient_of("mean")
def _mean_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    (_, count, restored), shape = _reduced(forward), x.shape
    return {"x": lambda g: broadcast_to(restored(cast(widen(g) / (count or 1), g.dtype)), shape)}


def _var_rule(x: Spec, axis: Axes, keepdims: bool, correction: float) -> Result:
    correction = rules.as_finite(correction, "correction", minimum=0)
    reduced = _float_rule(x, axis, keepdims)
    return result(*reduced.outputs, correction=correction, **reduced.attributes)


@composite(_var_rule)
def var(x: Tensor, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The sum of squared deviations over `n - correction`; NaN unless that is positive."""
    wide = widen(x)
    deviation = wide - mean(wide, axis, keepdims=True)
    freedom = _count(x._spec, axis) - correction
    squares = sum(deviation * deviation, axis, keepdims)
    return cast(squares / (freedom if freedom > 0 else math.nan), x.dtype)


@gradient_of("var")
def _var_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    axes, count, restored = _reduced(forward)
    freedom = count - forward.call.attributes["correction"]

    def of_x(g: Tensor) -> Tensor:
        values = widen(x)
        deviation = values - mean(values, axes, keepdims=True)
        return deviation * widen(restored(g)) * (2 / freedom if freedom > 0 else math.nan)

    return {"x": of_x}


def _rescaled(x: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
    """`x` times a power of two that keeps its squares in range, and that power.

    Equal values become zeros, since a rounded mean would give them a spread.
    """
    wide = widen(x)
    highest, lowest = max(wide, axis, keepdims=True), min(wide, axis, keepdims=True)
    scale = power_of_two(-split_exponent(maximum(highest, -lowest))[1], wide.dtype)
    return wide * where(highest == lowest, 0, scale), scale


@composite(_var_rule)
def std(x: Tensor, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The square root of `var`, even where that would overflow or underflow."""
    if x.size == 0:
        return var(x, axis, keepdims, correction=correction)
    scaled, scale = _rescaled(x, axis)
    spread = sqrt(var(scaled, axis, keepdims, correction=correction))
    return cast(spread / reshape(scale, spread.shape), x.dtype)


@gradient_of("std")
def _std_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    axes, count, restored = _reduced(forward)
    freedom = count - forward.call.attributes["correction"]

    def of_x(g: Tensor) -> Tensor | None:
        if x.size == 0:
            return None
        scaled, _ = _rescaled(x, axes)
        deviation = scaled - mean(scaled, axes, keepdims=True)
        squares = sum(deviation * deviation, axes, keepdims=True)
        # Without any spread this is a kink, and the gradient is 0 as for `abs`.
        norm = sqrt(where(squares == 0, 1, squares) * (freedom if freedom > 0 else math.nan))
        return deviation / norm * widen(restored(g))

    return {"x": of_x}


@composite(_float_rule)
def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow; of no elements, -inf."""
    if x.size == 0:
        return log(sum(x, axis, keepdims))
    wide = widen(x)
    peak = max(wide, axis, keepdims=True)
    shift = where(isfinite(peak), peak, 0)
    total = sum(exp(wide - shift), axis, keepdims)
    return cast(log(total) + reshape(shift, total.shape), x.dtype)


@gradient_of("logsumexp")
def _logsumexp_gradient(forward: Forward, x: Tensor, *attributes: object) -> Pullbacks:
    axes, _, restored = _reduced(forward)

    def of_x(g: Tensor) -> Tensor | None:
        if x.size == 0:
            return None
        # Shifting by the result would carry its rounding, which grows with it, into every weight.
        values = widen(x)
        peak = max(values, axes, keepdims=True)
        weights = exp(values - where(isfinite(peak), peak, 0))
        total = sum(weights, axes, keepdims=True)
        return weights * (widen(restored(g)) / where(total == 0, 1, total))

    return {"x": of_x}
