"""Gradients of the reductions and of softmax."""

import math
from collections.abc import Callable
from typing import Any

from tensorproof.kernels import dtypes
from tensorproof.kernels.autograd.cotangent import inverse
from tensorproof.kernels.autograd.rule import (
    Pullbacks,
    Step,
    gradient_of,
    unrounded_output,
    wide,
)
from tensorproof.kernels.constants import constant
from tensorproof.kernels.ops import layout, reductions
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.elementwise import exp, isfinite, isnan, where
from tensorproof.kernels.ops.layout import broadcast_to, concat, permute, reshape
from tensorproof.kernels.ops.scaling import join_exponent, split_exponent
from tensorproof.kernels.ops.softmax import softmax
from tensorproof.kernels.spec import Shape
from tensorproof.kernels.tensor import Tensor


def _reduced(step: Step) -> tuple[Shape, int, Callable[[Tensor], Tensor]]:
    """The axes, the elements in them, and a function that gives a result those axes back."""
    axes, shape = step.call.attributes["axes"], step.call.operands[0].shape
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    count = math.prod(shape[axis] for axis in axes)
    return axes, count, lambda g: g if g.shape == kept else reshape(g, kept)


@gradient_of("sum")
def _sum(step: Step, x: Tensor, *attributes: Any) -> Pullbacks:
    (_, _, restored), shape = _reduced(step), x.shape
    return {"x": lambda g: broadcast_to(restored(g), shape)}


@gradient_of("mean")
def _mean(step: Step, x: Tensor, *attributes: Any) -> Pullbacks:
    (_, count, restored), shape = _reduced(step), x.shape
    return {"x": lambda g: broadcast_to(restored(cast(wide(g) / max(count, 1), g.dtype)), shape)}


@gradient_of("var")
def _var(step: Step, x: Tensor, *attributes: Any) -> Pullbacks:
    axes, count, restored = _reduced(step)
    freedom = count - step.call.attributes["correction"]

    def of_x(g: Tensor) -> Tensor:
        values = wide(x)
        deviation = values - reductions.mean(values, axes, keepdims=True)
        return deviation * wide(restored(g)) * (2 / freedom if freedom > 0 else math.nan)

    return {"x": of_x}


@gradient_of("max", "min")
def _extreme(step: Step, x: Tensor, *attributes: Any) -> Pullbacks:
    (axes, _, restored), y = _reduced(step), step.output

    def of_x(g: Tensor) -> Tensor:
        wins = (x == restored(y)) | isnan(x)
        ties = cast(reductions.sum(wins, axes, keepdims=True), dtypes.accumulator(x.dtype))
        return where(wins, cast(wide(restored(g)) / ties, x.dtype), 0)

    return {"x": of_x}


@gradient_of("prod")
def _prod(step: Step, x: Tensor, *attributes: Any) -> Pullbacks:
    axes, count, _ = _reduced(step)
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)

    def of_x(g: Tensor) -> Tensor | None:
        if x.size == 0:
            return None
        moved = permute(wide(x), order)
        others = _product_of_the_others(*split_exponent(reshape(moved, (-1, count))))
        fraction, exponent = split_exponent(reshape(wide(g), (-1, 1)))
        rows = join_exponent(fraction * others[0], exponent + others[1])
        return permute(reshape(rows, moved.shape), inverse(order))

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


@gradient_of("cumsum")
def _cumsum(step: Step, x: Tensor, axis: int) -> Pullbacks:
    def flipped(values: Tensor) -> Tensor:
        return layout.slice(values, step=-1, axis=axis)

    return {"x": lambda g: flipped(reductions.cumsum(flipped(g), axis))}


@gradient_of("logsumexp")
def _logsumexp(step: Step, x: Tensor, *attributes: Any) -> Pullbacks:
    axes, _, restored = _reduced(step)

    def of_x(g: Tensor) -> Tensor | None:
        if x.size == 0:
            return None
        # Shifting by the result would carry its rounding, which grows with it, into every weight.
        values = wide(x)
        peak = reductions.max(values, axes, keepdims=True)
        weights = exp(values - where(isfinite(peak), peak, 0))
        total = reductions.sum(weights, axes, keepdims=True)
        return weights * (wide(restored(g)) / where(total == 0, 1, total))

    return {"x": of_x}


@gradient_of("softmax")
def _softmax(step: Step, x: Tensor, axis: int) -> Pullbacks:
    output = unrounded_output(step, x, lambda values: softmax(values, axis))

    def of_x(g: Tensor) -> Tensor:
        g, y = wide(g), output()
        return y * (g - reductions.sum(g * y, axis, keepdims=True))

    return {"x": of_x}


@gradient_of("log_softmax")
def _log_softmax(step: Step, x: Tensor, axis: int) -> Pullbacks:
    def of_x(g: Tensor) -> Tensor:
        g = wide(g)
        return g - softmax(wide(x), axis) * reductions.sum(g, axis, keepdims=True)

    return {"x": of_x}
